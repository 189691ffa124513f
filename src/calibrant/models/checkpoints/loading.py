"""Loads a transformers classifier whole: no weight that should have been trained is left random."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from calibrant.errors import InputError
from calibrant.models.checkpoints import folders
from calibrant.models.checkpoints.folders import read_config
from calibrant.models.checkpoints.source import ADAPTED, head_of, read_shapes, unnamed


def load_trained(folder: Path) -> Any:
    """The classifier in `folder` as it is, with any PEFT adapter merged in."""
    head = head_of(folder)
    if head is None:
        raise InputError(f"{folder} has no classification head, so its outputs would be random; set finetune: true")
    model, absent, unused = _load(folder, head.labels[-head.size :])
    if absent:
        only_head = not _of_body(model, absent)
        raise _incomplete(folder, absent, unused, "set finetune: true" if only_head else "")
    config = read_config(folders.config_folder(folder))
    stock = type(model).__name__ in (config.get("architectures") or [type(model).__name__]) and "auto_map" not in config
    if not stock and folders.base_of(folder) == folder and (own := [key for key in unused if "pooler" not in key]):
        raise InputError(
            f"{folder} has layers of its own ({_some(own)}), which {type(model).__name__} would leave out; "
            "give its saved outputs to `calibrant compare`, or set finetune: true"
        )
    return model


def load_for_training(folder: Path, labels: Sequence[str]) -> Any:
    """The model in `folder` under a head for `labels`. What is new draws from torch's global generator."""
    head = head_of(folder)
    adapted = head if folders.base_of(folder) != folder else None
    model, absent, unused = _load(folder, adapted.labels[-adapted.size :] if adapted else labels)
    if lacking := _of_body(model, absent):
        raise _incomplete(folder, lacking, unused)
    name, layer = last_layer(model)
    if adapted or f"{name}.weight" not in absent:
        _match_classes(layer, head.labels if head and head.size > 1 else (), labels)
    model.config.update(_names(labels) | {"problem_type": None})
    model.num_labels = len(labels)
    return model


def load_tokenizer(folder: Path, model: Any) -> Any:
    # Left unsaid, transformers would ask on the terminal whether to run a folder's code.
    tokenizer = AutoTokenizer.from_pretrained(
        folders.tokenizer_folder(folder), config=model.config, trust_remote_code=False
    )
    check_vocabulary(folder, tokenizer, model)
    return tokenizer


def check_vocabulary(folder: Path, tokenizer: Any, model: Any) -> None:
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    # Texts are never given these two.
    unused = (tokenizer.pad_token_id, tokenizer.mask_token_id)
    if rows and (beyond := [token for token, i in tokenizer.get_vocab().items() if i >= rows and i not in unused]):
        raise InputError(
            f"the tokenizer of {folder} has tokens that its model lacks ({_some(beyond)}); give the tokenizer that "
            "it was trained with, or call resize_token_embeddings and save it again"
        )


def copy_into_memory(model: nn.Module) -> None:
    """transformers maps weights from their files, where they would change or vanish if a file were overwritten."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


def last_layer(model: Any) -> tuple[str, nn.Linear]:
    """The layer that gives the logits, and its name."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return [(name, layer) for name, layer in layers if layer.out_features == model.config.num_labels][-1]


def _load(folder: Path, labels: Sequence[str]) -> tuple[Any, set[str], set[str]]:
    """The model, the weights that its files lack, and those in its files that it has no place for."""
    settings, base = dict(read_config(folders.config_folder(folder))), folders.base_of(folder)
    family = settings["model_type"]
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{folder} is a {family!r} model, for which transformers has no classifier, and calibrant runs no code "
            "from a model's folder; give its saved outputs to `calibrant compare`"
        )
    settings.pop("num_labels", None)
    config = CONFIG_MAPPING[family].from_dict(settings | _names(labels) | {"problem_type": None})
    model, report = AutoModelForSequenceClassification.from_pretrained(
        base, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
    )
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if base != folder:
        saved = set(read_shapes(folders.adapter_files(folder)))
        model, absent = _merged(model, folder, saved), absent - {key.removeprefix(ADAPTED) for key in saved}
    copy_into_memory(model)
    return model, absent, set(report["unexpected_keys"])


def _merged(model: Any, folder: Path, saved: set[str]) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    remedy = "save the PEFT adapter again"
    try:
        # PEFT only warns of missing weights, which are refused below.
        with catch_warnings(action="ignore", category=UserWarning):
            adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except KeyError as error:
        raise _incomplete(folder, set(map(str, error.args)), set(), remedy) from error
    if adapted.active_peft_config.is_prompt_learning:
        raise InputError(
            f"{folder} is a prompt-tuning adapter, which cannot be merged into its base model; "
            "give its saved outputs to `calibrant compare`"
        )
    if absent := set(get_peft_model_state_dict(adapted, save_embedding_layers=False)) - saved:
        raise _incomplete(folder, absent, set(), remedy)
    return adapted.merge_and_unload().requires_grad_()


@torch.no_grad()
def _match_classes(layer: nn.Linear, old: Sequence[str], new: Sequence[str]) -> None:
    """A class keeps its trained row if the old head had one of its name, and otherwise starts afresh."""
    old = [str(i) for i in range(len(old))] if tuple(old) == unnamed(len(old)) else old
    if list(old) == list(new):
        return
    fresh = nn.Linear(layer.in_features, len(new), bias=layer.bias is not None)
    for values, trained in zip(fresh.parameters(), layer.parameters(), strict=True):
        for row, name in enumerate(new):
            if name in old:
                values[row] = trained[old.index(name)]
    layer.weight, layer.bias, layer.out_features = fresh.weight, fresh.bias, len(new)


def _names(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}


def _of_body(model: Any, keys: set[str]) -> set[str]:
    return {key for key in keys if key.startswith(f"{model.base_model_prefix}.") and ".pooler" not in key}


def _incomplete(folder: Path, absent: set[str], unused: set[str], remedy: str = "") -> InputError:
    instead = f" (it has {_some(unused)})" if unused else ""
    unwrap = "save the stock model with save_pretrained, outside any wrapper such as torch.compile's"
    remedy = remedy or (unwrap if unused else "give the config.json that was saved with these weights")
    return InputError(
        f"{folder} has no weights of the right shape for {_some(absent)}{instead}, which would be random; {remedy}"
    )


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
