"""Finds, trains and runs models. Start at `formats.open_model`; torch is imported only when a model is opened.

`network` runs a transformers classifier and `encoders` a sentence encoder. Both take texts through `tokens`, and
then in batches through `devices`.
"""
