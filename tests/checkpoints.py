"""Tiny checkpoints built from configs, and what stock transformers makes of them."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import torch
from helpers import plan_of
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from calibrant.storage.store import Store

LABELS = ["baggage", "booking", "weather"]
_TOPICS = {"baggage": "my bag is lost", "booking": "book a flight", "weather": "will it rain"}
_PLACES = ["in paris", "to the airport today", "now", "for me and my family next week", "please", "at the hotel"]
_SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
_OPTIONS = {
    "albert": {"embedding_size": 8},
    "bart": _SEQ2SEQ | {"init_std": 0.3, "decoder_start_token_id": 3},
    "convbert": {"embedding_size": 16},
    "deberta-v2": {"pooler_hidden_size": 16},
    "distilbert": {"hidden_dim": 16},
    "roberta": {"type_vocab_size": 1},
    "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "xlnet": {"d_inner": 16, "d_head": 8, "max_position_embeddings": None},
}


LEFT, NO_TYPES = {"padding_side": "left"}, {"model_input_names": ["input_ids", "attention_mask"]}


class Case(NamedTuple):
    family: str
    # The module that starts the head, and the token that it reads if it is given them all.
    head: str
    position: int | None
    tokenizer: dict = NO_TYPES
    config: dict | None = None


CASES = {
    "bert": Case("bert", "bert.pooler", 0, {}),
    "bert, padded left": Case("bert", "bert.pooler", 0, LEFT),
    "albert, padded left": Case("albert", "albert.pooler", None, LEFT),
    "roberta": Case("roberta", "classifier", 0),
    "deberta": Case("deberta-v2", "pooler", 0),
    "modernbert, mean": Case("modernbert", "head", None, config={"classifier_pooling": "mean"}),
    "convbert": Case("convbert", "classifier", 0, {}),
    "fnet": Case("fnet", "fnet.pooler", 0, {"model_input_names": ["input_ids"]}),
    "xlnet": Case("xlnet", "sequence_summary", -1, LEFT),
    "gpt2, no padding id": Case("gpt2", "score", -1, NO_TYPES | {"pad_token": None}, {"pad_token_id": None}),
    "gpt2, padded with its end": Case("gpt2", "score", -2, NO_TYPES | LEFT, {"pad_token_id": 3}),
    "llama": Case("llama", "score", -1),
    "bart": Case("bart", "classification_head", None),
    "t5": Case("t5", "classification_head", None),
    "one logit": Case("distilbert", "pre_classifier", None),
    "lora": Case("bert", "bert.pooler", 0, {}),
}
# The last holds an end token, of which an encoder-decoder wants as many in every text of a batch.
NEW_TEXTS = ["hi", "where do i find my bag at the airport in paris", "book a hotel", "rain [SEP] today"]


def build(family, tokenizer, labels=LABELS, **options):
    settings = _SHAPE | {"initializer_range": 0.3, "max_position_embeddings": 48, "vocab_size": len(tokenizer)}
    settings |= {"id2label": dict(enumerate(labels))} | _OPTIONS.get(family, {})
    settings = {name: value for name, value in settings.items() if value is not None}
    config = AutoConfig.for_model(family, **settings | {"pad_token_id": 0, "eos_token_id": 3} | options)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def save(model, tokenizer, folder, **tokenizer_settings):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    edit(folder / "tokenizer_config.json", **tokenizer_settings)
    return folder


def edit(path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def as_encoder(folder, *stages):
    """Lays out a model's folder as sentence-transformers does."""
    names = ["Transformer", *(stages or ["Pooling"])]
    modules = [
        {"name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=32, pooling_mode_mean_tokens=True)
    return folder


def overwrite(folder):
    """Zeroes every file in place, as `cp` over it would change it, and then deletes the folder."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    shutil.rmtree(folder)


def as_setfit(folder, head, **settings):
    joblib.dump(head, folder / "model_head.pkl")
    (folder / "config_setfit.json").write_text(json.dumps(settings))
    return folder


def suite(folder, model, classes=LABELS, **options):
    """A suite of 108 short texts for one model, with its table in `folder`."""
    rows = [f"{_TOPICS[label]} {a} {b},{label}" for label in classes for a in _PLACES for b in _PLACES]
    (folder / "rows.csv").write_text("\n".join(["text,label", *rows]))
    dataset = {"name": "rows", "file": str(folder / "rows.csv")}
    models = [{"id": str(model), **options}]
    return {"name": "s", "datasets": [dataset], "models": models, "methods": ["ts"], "resamples": 20}


def checkpoint_of(content):
    """The first checkpoint that the suite plans."""
    return plan_of(content).checkpoints[0].checkpoint


def store_in(folder):
    return Store(folder / "store").create()


@torch.no_grad()
def stock_outputs(model, folder, texts, head, position=None):
    """For each text alone: the logits, and the input of the module `head`, at `position` if it gets every token."""
    tokenizer, states = AutoTokenizer.from_pretrained(folder), []
    with model.get_submodule(head).register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0])):
        logits = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts]
    return np.stack(logits), np.stack([state if position is None else state[position] for state in states])
