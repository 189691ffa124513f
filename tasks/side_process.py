"""Runs steps in other processes, where pure Python cannot hold the interpreter lock that a GPU's step needs.

Not multiprocessing, whose children run the caller's script again, and outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress

from calibrant.errors import RunError, describe_failure
from calibrant.storage.store import Store
from calibrant.tasks.step import Step, StepContext

_IDLE: list["subprocess.Popen[bytes]"] = []


def run_aside(step: Step, store: Store) -> int:
    """Waits for a side process to do the step, and returns that process's id."""
    try:
        process = _IDLE.pop()
    except IndexError:
        process = _start()
    assert process.stdin and process.stdout
    try:
        process.stdin.write(pickle.dumps((step, str(store.root))))
        process.stdin.flush()
        failure = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError) as error:
        raise RunError(f"its process ended with status {process.wait()}, perhaps for lack of memory") from error
    _IDLE.append(process)
    if failure:
        raise RunError(failure)
    return process.pid


def stop_side_processes() -> None:
    """Ends those that are idle."""
    with suppress(IndexError):
        while True:
            _IDLE.pop().communicate()


def _start() -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, "-P", "-m", __name__]
    # Its own session keeps Ctrl-C from it. It ends when its input closes, however the parent ends.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):
        while True:
            step, root = pickle.load(sys.stdin.buffer)
            failure = None
            try:
                step.run(StepContext(Store(root)))
            except Exception as error:  # whatever a step raises is the parent's to report
                failure = describe_failure(error)
            answers.write(pickle.dumps(failure))
            answers.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
