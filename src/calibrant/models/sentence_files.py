"""A sentence encoder's folder, as sentence-transformers lays it out, read without torch."""

from dataclasses import dataclass
from pathlib import Path

from calibrant.errors import InputError
from calibrant.models import folders
from calibrant.models.config import hidden_size, longest_input, optional_json, read_config, read_json
from calibrant.models.source import ModelSource
from calibrant.models.weights import matching, read_shapes, weight_files

_MODULES, _PROMPTS, _BODY_SETTINGS = "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"
# Older folders have a flag for each. Several are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LONGEST_UNSTATED = 512
HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class Module:
    """One stage of an encoder: `name` is Transformer, Pooling, Dense or Normalize."""

    name: str
    folder: Path


@dataclass(frozen=True)
class EncoderLayout:
    """What a folder says about how its texts become embeddings."""

    # The folder of the transformer and its tokenizer.
    body: Path
    pooling: tuple[str, ...]
    pools_prompt: bool = True
    after_pooling: tuple[Module, ...] = ()
    prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False
    # How many leading dimensions are kept; None keeps all.
    width: int | None = None


def read_layout(folder: Path) -> EncoderLayout:
    """A plain encoder, which states nothing, is pooled by its mean, and a causal language model by its last token."""
    if not (modules := _modules(folder)):
        config = read_json(folder / "config.json")
        causal = any(name.endswith("ForCausalLM") for name in config.get("architectures") or [])
        return EncoderLayout(folder, ("lasttoken" if causal and config.get("is_causal", True) else "mean",))
    body, pooling = modules[0].folder, read_json(modules[1].folder / "config.json")
    settings, prompts = optional_json(body, _BODY_SETTINGS), optional_json(folder, _PROMPTS)
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - set(_POOLING_FLAGS.values()):
        raise InputError(f"{folder} pools by {min(unknown)!r}, which calibrant cannot do; choose another encoder")
    return EncoderLayout(
        body=body,
        pooling=tuple(modes),
        pools_prompt=pooling.get("include_prompt", True),
        after_pooling=tuple(modules[2:]),
        prompt=(prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or "",
        max_length=settings.get("max_seq_length"),
        lower_case=settings.get("do_lower_case", False),
        width=prompts.get("truncate_dim"),
    )


def inspect_encoder(location: str) -> ModelSource:
    """What planning needs of the sentence encoder at a Hub id or an absolute path."""
    folder = fetch_encoder(location)
    layout = read_layout(folder)
    content, config = folders.digest(folder, encoder_files(folder)), read_config(layout.body)
    read_shapes(weight_files(layout.body))
    return ModelSource(
        location, content, hidden_size(config), longest_input(config), own_length=own_length(layout), kind="encoder"
    )


def own_length(layout: EncoderLayout) -> int:
    """The number of tokens at which the encoder's authors cut a text."""
    positions = longest_input(read_config(layout.body))
    stated = layout.max_length or optional_json(layout.body, "tokenizer_config.json").get("model_max_length")
    # A tokenizer without a limit states 1e30.
    return min((int(n) for n in (stated, positions) if n and n < 2**31), default=_LONGEST_UNSTATED)


def encoder_files(folder: Path) -> list[Path]:
    """Every file that decides the embeddings."""
    if folders.base_of(folder) != folder:
        raise InputError(f"{folder} is a PEFT adapter; for a frozen encoder, save what merge_and_unload() returns")
    if not (modules := _modules(folder)):
        return folders.model_files(folder)
    body = modules[0].folder
    files = [*matching(folder, [_MODULES, _PROMPTS]), *folders.model_files(body), *body.glob(_BODY_SETTINGS)]
    for module in modules[1:]:
        files += matching(module.folder, ["config.json"])
        files += weight_files(module.folder) if module.name == "Dense" else []
    return files


def files_with_head(folder: Path) -> list[Path]:
    """Those of an encoder under a head: calibrant's own, or else SetFit's as it was published."""
    head = matching(folder, [HEAD_FILE]) or matching(folder, [folders.SETFIT_HEAD, folders.SETFIT_SETTINGS])
    return encoder_files(folder) + head


def fetch_encoder(location: str) -> Path:
    """The encoder's folder on this machine, downloaded if need be."""
    if Path(location).is_absolute():
        return folders.fetch(location)
    folder = folders.fetch(location, also=[_MODULES, _PROMPTS, _BODY_SETTINGS, "[0-9]_*/*.json"])
    for module in _modules(folder):
        if module.name in ("Transformer", "Dense") and module.folder != folder:
            folders.fetch(location, subfolder=module.folder.relative_to(folder).as_posix())
    return folder


def _modules(folder: Path) -> list[Module]:
    if not (folder / _MODULES).exists():
        return []
    try:
        listed = [(entry["type"], Path(entry["path"])) for entry in read_json(folder / _MODULES, list)]
        names = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in listed]
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / _MODULES} does not list types and paths; save the encoder again") from error
    if any(path.is_absolute() or ".." in path.parts for _, path in listed):
        raise InputError(f"{folder / _MODULES} names a path outside its folder; save the encoder again")
    if names[:2] != ["Transformer", "Pooling"] or set(names[2:]) - {"Dense", "Normalize"}:
        raise InputError(
            f"{folder} is made of {', '.join(names)}, and calibrant runs Transformer and Pooling, then Dense or "
            "Normalize; choose another encoder"
        )
    return [Module(name, folder / path) for name, (_, path) in zip(names, listed, strict=True)]
