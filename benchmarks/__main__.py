"""`make bench`: prints a Markdown table of each stage against its peer, and fails if their answers differ."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.setting import Setting
from calibrant._environment import keep_freed_memory, keep_libraries_quiet
from calibrant.models.fast.cpu_layers import cpu_capabilities

_STAGES = {
    "training": "encoders",
    "inference": "encoders",
    "optimisations": "encoders",
    "busy": "encoders",
    "precision": "precision",
    "search": "search",
    "scale": "search",
    "recall": "recall",
    "wide_recall": "recall",
    "fitting": "fitting",
    "serving": "serving",
    "shipping": "shipping",
    "latency": "shipping",
    "hosting": "hosting",
    "grid": "pipelines",
    "short_job": "pipelines",
    "short_commands": "pipelines",
    "growth": "pipelines",
    "shared_encoder": "once",
    "many_classes": "once",
    "many_classes_embedded": "once",
    "sweep": "pipelines",
}
_SLOW = ("precision", "recall", "wide_recall", "serving", "shipping", "latency", "hosting", "grid", "growth")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(_STAGES))
    parser.add_argument("--quick", action="store_true", help="smaller models and fewer rows")
    parser.add_argument("--data-dir", type=Path, default=os.environ.get("CALIBRANT_DATA_DIR") or None)
    arguments = parser.parse_args()
    # A peer that shares this process gains from it too.
    keep_freed_memory()
    keep_libraries_quiet()
    print(_machine(), end="\n\n")
    print("| Stage | Peer | Result | Detail |\n|---|---|---|---|", flush=True)
    for stage in arguments.only or [name for name in _STAGES if not (arguments.quick and name in _SLOW)]:
        with tempfile.TemporaryDirectory() as scratch:
            measure = getattr(import_module(f"benchmarks.{_STAGES[stage]}"), stage)
            for line in measure(Setting(arguments.quick, arguments.data_dir, Path(scratch))):
                print(line, flush=True)


def _machine() -> str:
    import torch

    cpu = cpu_capabilities()
    features = [name for name in ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16") if cpu.get(name)]
    return f"{cpu.get('cpu_name')} ({', '.join(features)}), {torch.get_num_threads()} threads"


if __name__ == "__main__":
    main()
