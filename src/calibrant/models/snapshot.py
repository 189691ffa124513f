"""The state of a fine-tuning run in progress, without pickle."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file


def save_snapshot(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, progress: dict[str, Any]
) -> None:
    # Copies, because safetensors refuses tied weights, such as BART's and T5's embeddings.
    tensors = {f"model/{name}": value.to("cpu", copy=True) for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    save_file({k: v.contiguous() for k, v in tensors.items()}, unfinished, {"progress": json.dumps(progress)})
    unfinished.replace(path)


def restore_snapshot(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
    """The saved progress, or None when there is no whole snapshot and the run starts afresh."""
    groups: dict[str, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            progress: dict[str, Any] = json.loads(file.metadata()["progress"])
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
    except (OSError, SafetensorError):
        return None
    weights = groups.pop("model")
    # The first release kept every token's embedding here.
    if any(weights[name].shape != value.shape for name, value in model.state_dict().items()):
        return None
    model.load_state_dict(weights)
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return progress
