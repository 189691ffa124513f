"""Finds, trains and runs models. Start at `formats.open_model`; torch is imported only when a model is opened.

`network` is a transformers classifier and `encoders` a sentence encoder. Both are a `devices.TorchModel`, which
tokenises texts and runs them in batches.
"""
