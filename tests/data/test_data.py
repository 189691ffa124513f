import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from helpers import SHARED, needs_shared, plan_of, run_steps, tiny_suite
from hypothesis import given
from hypothesis import strategies as st

from calibrant.data import DATASETS, Reader, Rows
from calibrant.data.builtin import QQP, SNLI, TWITTER_PPDB
from calibrant.data.corpus import NO_ROWS
from calibrant.errors import InputError
from calibrant.outputs.source import Role
from calibrant.storage.store import Store


def put(mirror, source, split, columns):
    path = mirror / source.repository / source.config / f"{split}.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    Dataset.from_dict(columns).to_parquet(path)


@pytest.fixture
def pairs_mirror(tmp_path):
    for source in (QQP, SNLI):
        for split in ("train", "validation"):
            columns = {name: [f"{name} {split} {i}" for i in range(40)] for name in source.texts}
            put(tmp_path, source, split, columns | {"label": [i % 2 for i in range(39)] + [-1]})
    return tmp_path


@given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.floats(0, 1), st.integers(0, 5))
def test_a_split_is_a_seeded_stratified_partition(labels, share, seed):
    rows = Rows([(str(i),) for i in range(len(labels))], np.array(labels))
    first, second = rows.split(share, seed)
    assert sorted([*first.examples, *second.examples]) == sorted(rows.examples)
    assert first.key == rows.split(share, seed)[0].key
    assert np.abs(np.bincount(first.labels, minlength=4) - share * np.bincount(labels, minlength=4)).max() <= 2.5


@needs_shared
@pytest.mark.parametrize(
    ("name", "seen", "sizes"),
    [
        ("clinc", False, (150, 15000, 3000, 4500, 1000)),
        ("sst2", False, (2, 53880, 872, 13469, 0)),
        ("sst2", True, (2, 67349, 872, 1821, 0)),
        ("20news", False, (20, 11314, 3766, 3766, 0)),
        ("imdb", False, (2, 25000, 8250, 16750, 13469)),
        ("snli", False, (3, 19999, 4921, 4921, 0)),
        ("banking77", False, (62, 6935, 1225, 2480, 600)),
    ],
)
def test_splits_have_the_protocols_sizes(name, seen, sizes):
    corpus = DATASETS.get(name)(Reader(SHARED / "data", train_is_seen=seen))
    assert (
        tuple(map(len, (corpus.label_names, corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_test)))
        == sizes
    )


@pytest.mark.parametrize(
    "name",
    ["travel", *(pytest.param(n, marks=[needs_shared, pytest.mark.slow]) for n in ("clinc", "imdb", "banking77"))],
)
def test_calibration_rows_overlap_nothing(name, tiny_model):
    sources = ["own"] if name == "travel" else ["own", "sst2"]
    suite = tiny_suite(tiny_model, datasets=[name], ood_sources=sources, ood_sizes=[5000], max_error=0.1)
    subject = plan_of(suite, None if name == "travel" else SHARED / "data").checkpoints[0]

    def texts(*roles):
        sets = (rows.texts for cell in subject.cells for rows in cell.step.run_outputs.sets if rows.role in roles)
        return {example for each in sets for example in subject.data.rows.get(each, NO_ROWS).examples}

    fitted, certifying, elsewhere = (
        texts(Role.FIT, Role.OOD_SOURCE),
        texts(Role.CERTIFY),
        texts(Role.TRAIN, Role.EVALUATE),
    )
    assert fitted and certifying and not (fitted | certifying) & elsewhere and not fitted & certifying


@pytest.mark.parametrize("nested", [False, True])
def test_twitter_ppdb_in_either_shape(nested, pairs_mirror, tiny_model, tmp_path):
    columns = {"sent1": ["a", "b", "c"], "sent2": ["x", "y", "z"], "labels": [1, 0, 1]}
    put(pairs_mirror, TWITTER_PPDB, "test", {name: [values] if nested else values for name, values in columns.items()})
    rows = DATASETS.get("qqp")(Reader(pairs_mirror)).shifts["twitterppdb"]()
    assert (rows.examples, rows.labels.tolist()) == ([("a", "x"), ("b", "y"), ("c", "z")], [1, 0, 1])
    store = Store(tmp_path / "store").create()
    last = run_steps(tiny_suite(tiny_model, datasets=["qqp"]), store, pairs_mirror)[-1]
    assert {"twitterppdb", "keyboard-3"} < {figure["eval_set"] for figure in store.artifacts.facts(last.ref)["figures"]}


def test_twitter_ppdb_is_optional_but_must_be_right(pairs_mirror, tiny_model):
    suite = tiny_suite(tiny_model, datasets=["qqp"])
    problems = {(p.kind, p.subject): p.message for p in plan_of(suite, pairs_mirror).problems}
    assert "--data-dir" in problems["skipped", "qqp/twitterppdb"]
    assert problems["dropped", "qqp"] == "2 row(s) left out: no label"
    put(pairs_mirror, TWITTER_PPDB, "test", {"sent1": ["a"], "sent2": ["b"], "labels": [4]})
    with pytest.raises(InputError, match="votes out of six"):
        plan_of(suite, pairs_mirror)


def test_a_pair_given_to_a_single_text_model_is_joined(pairs_mirror, tiny_model):
    data = plan_of(tiny_suite(tiny_model, ood_sources=["snli"]), pairs_mirror).checkpoints[0].data
    assert ("premise train 0 hypothesis train 0",) in data.source_rows("snli").examples


def hub_serving(files, busy_for):
    commit = "0" * 40
    entries = [
        {"type": "file", "path": name, "size": len(body), "oid": sha1(body).hexdigest()} for name, body in files.items()
    ]

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            path, status = self.path.partition("?")[0], 200
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if busy_for:
                status, body = busy_for.pop(), b""
            elif "/resolve/" in path:
                body = files.get(path.partition("/resolve/")[2].partition("/")[2], b"")
                status = 200 if body else 404
            elif "/tree/" in path or "/paths-info/" in path:
                inner = path.partition("/tree/")[2].partition("/")[2]
                body = json.dumps([entry for entry in entries if entry["path"].startswith(inner)]).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "clinc/clinc_oos", "sha": commit, "siblings": siblings}).encode()
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": sha1(body).hexdigest(), "X-Repo-Commit": commit}
            for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.slow
def test_a_hub_that_is_busy_at_first_gives_the_mirrors_rows(tmp_path):
    folder, files = tmp_path / "clinc/clinc_oos/plus", {}
    for split in ("train", "validation", "test"):
        rows = Dataset.from_dict({"text": [f"{split} {i}" for i in range(9)], "intent": [0, 1, 2] * 3})
        folder.mkdir(parents=True, exist_ok=True)
        rows.cast_column("intent", ClassLabel(names=["a", "oos", "b"])).to_parquet(folder / f"{split}.parquet")
        files[f"{split}.parquet"] = (folder / f"{split}.parquet").read_bytes()
    listed = [{"split": name.removesuffix(".parquet"), "path": name} for name in files]
    files["README.md"] = f"---\nconfigs: {json.dumps([{'config_name': 'plus', 'data_files': listed}])}\n---\n".encode()
    # The export service lives on a second host name, which a test must not look up.
    code = """from calibrant.data import DATASETS, Reader
import datasets
datasets.config.USE_PARQUET_EXPORT = False
corpus = DATASETS.get("clinc")(Reader(None))
print(corpus.label_names, corpus.train.key, corpus.out_of_scope_test.key)"""
    with hub_serving(files, busy_for=[503, 503]) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120)
        hub.shutdown()
    corpus = DATASETS.get("clinc")(Reader(tmp_path))
    assert result.stdout == f"('a', 'b') {corpus.train.key} {corpus.out_of_scope_test.key}\n", result.stderr
