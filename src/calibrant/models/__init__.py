"""Fine-tuning and inference. Needs only torch, transformers and numpy, and loads them on demand."""
