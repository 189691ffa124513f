"""An int8 export of MiniLM on CLINC150: one message against a transformers pipeline, and the light runtime's cost."""

import json
import subprocess
import sys
import venv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import transformers

import calibrant
from benchmarks.processes import run_suite
from benchmarks.setting import MINILM, Setting
from benchmarks.timing import Line, timed
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.deploy.runtime.wheel import write_wheel

_MESSAGES = 300
_FIRST_ANSWER = """import calibrant, json, re, sys, time
texts, bot = json.load(sys.stdin), calibrant.load(sys.argv[1])
bot.predict(texts[:1])
# Not getrusage, whose peak a child inherits from its parent.
kilobytes = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([time.process_time(), kilobytes, [[each.label, each.decision] for each in bot.predict(texts)]]))"""


def shipping(setting: Setting) -> Iterator[Line]:
    suite = {
        "datasets": [{"name": "clinc", "limit": {"train": 7500}}],
        "models": [MINILM],
        "methods": ["dac_plus"],
        "ood_sources": ["own"],
    }
    run_suite(setting, "store", suite | {"oos_rate": 0.22, "max_error": 0.03})
    store, int8, stock = (setting.scratch / name for name in ("store", "int8", "torch"))
    conversion = calibrant.export("latest", int8, runtime="onnx-int8", store=store).conversion
    calibrant.export("latest", stock, store=store)
    assert conversion is not None
    texts, stage = _messages(setting), "One message in int8, with its decision"
    pipeline = transformers.pipeline("text-classification", str(stock / "model"))
    yield _against_pipeline(stage, texts, calibrant.load(int8), pipeline)
    yield Line(stage, "The torch export", "", " ".join(conversion.described()))
    yield from _light_runtime(setting.scratch, int8, texts)


def latency(setting: Setting) -> Iterator[Line]:
    """The first row of `shipping`, with a head in the place of fine-tuning. Its signals and rows are the same."""
    dataset = {"name": "clinc", "limit": {"train": 7500, "validation": 600, "test": _MESSAGES}}
    suite = {"datasets": [dataset], "models": [{"id": MINILM, "finetune": "head"}], "methods": ["dac_plus"]}
    run_suite(setting, "store", suite | {"ood_sources": ["own"], "noise": {}, "oos_rate": 0.22, "resamples": 20})
    int8 = setting.scratch / "int8"
    calibrant.export("latest", int8, runtime="onnx-int8", accept_at=0.9, store=setting.scratch / "store")
    bot = calibrant.load(int8)
    # Its own head is untrained, which takes no less time.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(bot.label_names))
    pipeline = transformers.pipeline("text-classification", model, tokenizer=MINILM)
    yield _against_pipeline("One message in int8 under a head, with its decision", _messages(setting), bot, pipeline)


def _messages(setting: Setting) -> list[str]:
    return [text for (text,) in setting.corpus("clinc").test.at_most(_MESSAGES, 0).examples]


def _against_pipeline(stage: str, texts: list[str], bot: Predictor, pipeline: Callable[[str], object]) -> Line:
    ours, theirs = _one_at_a_time(texts, lambda text: bot.predict([text]), pipeline)
    return Line.ratio(stage, "A transformers pipeline, for the label alone", ours, theirs)


def _one_at_a_time(texts: list[str], *rivals: Callable[[str], object]) -> list[float]:
    """Each rival's median. They take turns at fifty messages, so that one's idle threads seldom slow the other."""
    seconds: list[list[float]] = [[] for _ in rivals]
    for start in range(0, len(texts), 50):
        for spent, rival in zip(seconds, rivals, strict=True):
            spent += [timed(partial(rival, text))[0] for text in texts[start : start + 50]]
    return list(map(median, seconds))


def _light_runtime(folder: Path, export: Path, texts: list[str]) -> Iterator[Line]:
    """In a fresh environment that has only the wheel, which must decide as the full install does."""
    venv.create(folder / "light", symlinks=True)
    python = folder / "light" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-qq", write_wheel(folder)], check=True)
    printed = subprocess.check_output([python, "-I", "-c", _FIRST_ANSWER, export], input=json.dumps(texts), text=True)
    seconds, kilobytes, decisions = json.loads(printed)
    if decisions != [[each.label, each.decision] for each in calibrant.load(export).predict(texts)]:
        raise AssertionError("the runtime and the full install decide differently")
    size = sum(path.lstat().st_size for path in (folder / "light").rglob("*"))
    yield Line("The runtime, installed", "", f"{size / 1e6:.0f} MB", f"The same decisions on {len(texts)} messages")
    yield Line("Its first answer", "", f"{seconds:.2f} s of CPU time", f"A peak of {kilobytes / 1e3:.0f} MB")
