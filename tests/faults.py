"""The real command, or a Dask worker's preload, made to stand still where STALL_IN says so that it can be killed."""

import os
import shutil
import time
from pathlib import Path

from calibrant.cli.main import main
from calibrant.storage import artifacts
from calibrant.storage.results import result_files, tables


def stall(module, function, when):
    original = getattr(module, function)

    def stalling(*arguments):
        original(*arguments)
        if when(*arguments):
            Path(os.environ["STALLED"]).touch()
            time.sleep(3600)

    setattr(module, function, stalling)


def install(where):
    if where == "finetune":
        from calibrant.models.training import finetune

        stall(finetune, "save_snapshot", lambda *arguments: arguments[-1]["step"] == 30)
    elif where == "export":
        stall(shutil, "copyfile", lambda *_: True)
    elif where == "record":
        stall(tables, "append", lambda store, table, *_: table == "figures")
    elif where == "mirror":
        from mlflow import MlflowClient

        stall(MlflowClient, "set_terminated", lambda *_: True)
    elif where == "merge":
        stall(result_files, "write_table", lambda path, _: path.parent.name == "runs")
    else:
        # With the artifact written but not yet renamed.
        stall(artifacts, "flush_to_disk", lambda path: path.parent.name.startswith(where))


install(os.environ["STALL_IN"])
if __name__ == "__main__":
    main()
