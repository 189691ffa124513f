import gc
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.resources import files
from typing import NamedTuple

import pytest
from helpers import FIGURES, answers, built_once, command, running, sql, tiny_suite, wait_until, write_suite
from hypothesis import settings
from travel import CORPUS

from calibrant._environment import keep_libraries_quiet
from calibrant.cli.main import dispatch
from calibrant.flows.servers.services import free_port

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
keep_libraries_quiet()
# As the command does, since each collection walks all that torch and Prefect have imported.
gc.set_threshold(100_000)
for name in ("PREFECT_API_URL", "PREFECT_PROFILE", "MLFLOW_TRACKING_URI", "CALIBRANT_STORE", "CALIBRANT_DATA_DIR"):
    os.environ.pop(name, None)
# Never the profiles of whoever runs the tests.
_PREFECT_HOME = tempfile.TemporaryDirectory()
os.environ["PREFECT_HOME"] = _PREFECT_HOME.name
os.environ["XDG_STATE_HOME"] = f"{_PREFECT_HOME.name}/state"
# Tiny models gain nothing from threads, and one thread gives the same bits in every process.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


class Finished(NamedTuple):
    store: object
    suite: object
    content: dict
    out: str
    err: str
    figures: list


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import BertTokenizer

    text = files("calibrant.data").joinpath("travel/messages.tsv").read_text().lower()
    letters = sorted(set(text) - set(" \t\n"))
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{c}" for c in letters),
        *re.findall(r"\w+", text),
    ]
    return BertTokenizer(vocab={word: i for i, word in enumerate(dict.fromkeys(words))})


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer):
    def build(folder):
        import torch
        from transformers import BertConfig, BertModel

        torch.manual_seed(0)
        shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        # Weights large enough that the words reach [CLS] from the first step.
        shape["initializer_range"] = 0.1
        model = BertModel(BertConfig(vocab_size=len(tokenizer), max_position_embeddings=64, **shape))
        # In place of pre-training, each word points to the intents that use it. So on any CPU it learns them well.
        uses = torch.zeros(len(tokenizer), shape["hidden_size"])
        for rows in (CORPUS.train, CORPUS.validation, CORPUS.test):
            for (text,), label in zip(rows.examples, rows.labels, strict=True):
                uses[tokenizer.encode(text, add_special_tokens=False), label] += 1
        model.embeddings.word_embeddings.weight.data += 3 * uses / (uses.sum(1, keepdim=True) + 1)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return built_once(tmp_path_factory, "tiny-bert", build)[0]


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny_model):
    """One undisturbed run of the real command, with nothing set up. Copy its store before changing it."""
    content = tiny_suite(tiny_model, methods=["uncalibrated", "ts", "dac", "dac_plus"], max_error=0.45)

    def build(folder):
        return command("run", write_suite(folder / "tiny.yaml", content), "--store", folder / "store")

    folder, (out, err) = built_once(tmp_path_factory, "finished", build)
    return Finished(folder / "store", folder / "tiny.yaml", content, out, err, sql(folder / "store", FIGURES))


@pytest.fixture
def store_copy(finished, tmp_path):
    return shutil.copytree(finished.store, tmp_path / "it's a [copy]=1")


@pytest.fixture(scope="session")
def busy_store(tmp_path_factory, finished, tiny_model):
    """Three suites and a monitored export. Do not change it."""
    from busy_store import fill

    def build(folder):
        fill(shutil.copytree(finished.store, folder / "it's a store"), tiny_model)

    return built_once(tmp_path_factory, "busy", build)[0] / "it's a store"


@pytest.fixture(scope="session")
def prefect_env(tmp_path_factory):
    """A team's own Prefect server."""
    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    env = {"PREFECT_HOME": str(home), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
    quick = {"PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1"}
    with running("server", "start", "--port", port, module="prefect", env=env | quick, log=home / "log"):
        wait_until(lambda: answers(f"{env['PREFECT_API_URL']}/health"))
        yield env


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. For bad input, checks that it is one line and returns that."""

    def call(*arguments, expect=0):
        capsys.readouterr()
        code = dispatch(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert code == expect, err
        if expect == 2:
            assert not out and err.count("\n") == 1, err
            return err
        return out, err

    return call


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")

    @contextmanager
    def page(**options):
        with sync_playwright() as playwright:
            yield playwright.chromium.launch(executable_path=path, args=flags).new_page(**options)

    return page


@pytest.fixture
def compile_latex(tmp_path):
    """Compiles tables with pdfLaTeX, in a document that loads only booktabs."""
    if shutil.which("pdflatex") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs pdflatex on the PATH")

    def compile_tables(paths):
        body = "\n\n".join(path.read_text() for path in paths)
        document = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\\end{{document}}\n"
        (tmp_path / "tables.tex").write_text(document)
        command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "tables.tex"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, [line for line in done.stdout.splitlines() if line.startswith("!")]

    return compile_tables
