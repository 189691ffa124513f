"""A sentence encoder's folder, as sentence-transformers lays it out, read without torch."""

from pathlib import Path
from typing import Any, NamedTuple

from calibrant.errors import InputError
from calibrant.models.checkpoints import folders
from calibrant.models.checkpoints.folders import Config, matching, optional_json, read_json, weight_files

_MODULES, _PROMPTS, _BODY_SETTINGS = "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"
_TEMPLATE = "chat_template.jinja"
HEAD_FILE = "head.safetensors"
# What the body's settings say for an encoder that reads plain text and gives a state for each token.
PLAIN_SETTINGS: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# With any value of these, a text's tokens are just its tokenizer's.
_SIMPLE_SETTINGS = ("max_seq_length", "do_lower_case", "backend", "unpad_inputs", "query_length", "document_length")


class _Module(NamedTuple):
    """An entry of modules.json: `name` is Transformer, Pooling, Dense or Normalize."""

    name: str
    folder: Path


def body_folder(folder: Path) -> Path:
    """Where the encoder's transformer and tokenizer are."""
    return next((module.folder for module in _modules(folder)), folder)


def has_own_processing(folder: Path) -> bool:
    """Whether the encoder does more than to tokenise, pool, and then transform the pooled vector.

    A chat template, `processing_kwargs` and a `Normalize` of each token's state are examples.
    """
    stated = {name: value for name, value in _body_settings(folder).items() if value and name not in _SIMPLE_SETTINGS}
    stages = [optional_json(module.folder, "config.json") for module in _modules(folder)[1:]]
    features = {stage.get(name) for stage in stages for name in ("module_input_name", "module_output_name")}
    return (
        any(value != PLAIN_SETTINGS.get(name) for name, value in stated.items())
        or not features <= {None, "sentence_embedding"}
        or _uses_template(folder)
    )


def encoder_files(folder: Path) -> list[Path]:
    """Every file that decides the embeddings."""
    if folders.base_of(folder) != folder:
        raise InputError(f"{folder} is a PEFT adapter; for a frozen encoder, save what merge_and_unload() returns")
    body = body_folder(folder)
    files = folders.model_files(body) + (matching(body, [_TEMPLATE]) if _uses_template(folder) else [])
    if modules := _modules(folder):
        files += matching(folder, [_MODULES, _PROMPTS]) + matching(body, [_BODY_SETTINGS])
    for module in modules[1:]:
        files += matching(module.folder, ["config.json"])
        if module.name == "Dense":
            files += weight_files(module.folder)
            # sentence-transformers would put Tanh in its place.
            name = str(read_json(module.folder / "config.json").get("activation_function", "torch.nn.Tanh"))
            if not name.startswith("torch.nn."):
                raise InputError(f"{module.folder} needs {name}, which is no layer of torch; choose another encoder")
    return files


def files_with_head(folder: Path) -> list[Path]:
    """Those of an encoder under a head: calibrant's own, or else SetFit's as it was published."""
    head = matching(folder, [HEAD_FILE]) or matching(folder, [folders.SETFIT_HEAD, folders.SETFIT_SETTINGS])
    return encoder_files(folder) + head


def fetch_encoder(location: str) -> Path:
    """The encoder's folder on this machine, downloaded if need be."""
    if Path(location).is_absolute():
        return folders.fetch(location)
    folder = folders.fetch(location, also=[_MODULES, _PROMPTS, _BODY_SETTINGS])
    modules = _modules(folder)
    settings = (body_folder(folder) / "sentence_bert_config.json").relative_to(folder).as_posix()
    folders.require_cached(location, [_PROMPTS, settings] if modules else [_MODULES])
    for module in (module for module in modules if module.folder != folder):
        within = module.folder.relative_to(folder).as_posix()
        folders.download(location, [f"{within}/*.json"])
        if module.name in ("Transformer", "Dense"):
            folders.fetch(location, subfolder=within)
    if not modules or _uses_template(folder):
        folders.download(location, [(body_folder(folder) / _TEMPLATE).relative_to(folder).as_posix()])
    return folder


def stated_length(folder: Path) -> int | None:
    """The number of tokens at which the encoder's authors cut a text, if they say."""
    body, settings = body_folder(folder), _body_settings(folder)
    processing = settings.get("processing_kwargs") or {}
    # In the order in which sentence-transformers prefers them.
    lengths = (
        *((processing.get(part) or {}).get("max_length") for part in ("chat_template", "common", "text")),
        *((settings.get(part) or {}).get("model_max_length") for part in ("tokenizer_args", "processor_kwargs")),
        settings.get("max_seq_length"),
        optional_json(body, "tokenizer_config.json").get("model_max_length"),
    )
    length = next(filter(None, lengths), None)
    # A tokenizer without a limit states 1e30.
    return int(length) if length and length < 2**31 else None


def _body_settings(folder: Path) -> Config:
    return optional_json(body_folder(folder), _BODY_SETTINGS) if _modules(folder) else {}


def _uses_template(folder: Path) -> bool:
    """A saved sentence encoder says so itself. Any other model uses the chat template that its tokenizer has."""
    if _modules(folder):
        return "message" in (_body_settings(folder).get("modality_config") or {})
    return (folder / _TEMPLATE).exists() or bool(optional_json(folder, "tokenizer_config.json").get("chat_template"))


def _modules(folder: Path) -> list[_Module]:
    if not (folder / _MODULES).exists():
        return []
    try:
        listed = [(entry["type"], Path(entry["path"])) for entry in read_json(folder / _MODULES, list)]
        names = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in listed]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _MODULES} does not list types and paths; save the encoder again") from error
    if any(path.is_absolute() or ".." in path.parts for _, path in listed):
        raise InputError(f"{folder / _MODULES} names a path outside its folder; save the encoder again")
    if names[:1] != ["Transformer"] or set(names[1:]) - {"Dense", "Normalize"} != {"Pooling"}:
        raise InputError(
            f"{folder} is made of {', '.join(names)}, and calibrant runs Transformer and Pooling, with any Dense or "
            "Normalize; choose another encoder"
        )
    return [_Module(name, folder / path) for name, (_, path) in zip(names, listed, strict=True)]
