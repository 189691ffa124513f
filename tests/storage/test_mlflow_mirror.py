import shutil
from collections import Counter

import pytest
from helpers import outputs_suite, record_run
from mlflow import MlflowClient

from calibrant.storage.mlflow_mirror import local_uri, mark_pending, mirror_pending, open_client
from calibrant.storage.runs.reports import keep_report
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow


def runs_in(store, experiment="own"):
    client = MlflowClient(local_uri(store))
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def counted(store, experiment="own"):
    return Counter(run.data.tags["calibrant.run_id"] for run in runs_in(store, experiment))


def test_the_mirror_over_reruns_a_rebuild_a_move_and_a_deletion(cli, tmp_path):
    store, suite = Store(tmp_path / "store"), outputs_suite(tmp_path) | {"resamples": 20}

    def run(**changes):
        run_id = record_run(suite | changes, store.root)
        keep_report(store, run_id, "page")
        mark_pending(store, run_id)
        assert mirror_pending(store) == 1
        return run_id

    first, same, wider = run(), run(), run(methods=["ts", "uncalibrated"])
    assert counted(store) == {first: 2, same: 1, wider: 2}
    (parent,) = [each for each in runs_in(store) if each.data.tags["calibrant.run_id"] == same]
    assert first in parent.data.tags["mlflow.note.content"]
    cli("store", "mirror", "--store", store.root)
    assert counted(store) == {first: 2, same: 1, wider: 2}

    store = Store(shutil.copytree(store.root, tmp_path / "copy"))
    client = open_client(store)
    for each in runs_in(store):
        for link in filter(None, (each.info.artifact_uri, each.data.tags.get("calibrant.report"))):
            assert link.startswith(f"{store.root.as_uri()}/")

    client.delete_experiment(client.get_experiment_by_name("own").experiment_id)
    last = run()
    assert counted(store, "own (2)") == {last: 2} and not counted(store)
