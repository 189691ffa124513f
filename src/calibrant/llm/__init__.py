"""An LLM behind an OpenAI-compatible endpoint: what it is asked, how, and how its replies are read."""
