"""Parses the command line and turns errors into exit codes. Commands load on demand, so --help is instant."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

from calibrant._environment import keep_freed_memory, keep_libraries_quiet, require_full_package
from calibrant.cli.arguments import build_parser
from calibrant.errors import BAD_INPUT, FAILED, INTERRUPTED, TERMINATED, InputError, RunError, describe_failure


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which then cleans up as Ctrl-C does."""


def dispatch(argv: list[str]) -> int:
    try:
        arguments = build_parser().parse_args(argv)
        module, _, function = arguments.handler.partition(":")
        if module not in ("predict", "host"):
            require_full_package("every command but predict and host")
        return int(getattr(import_module(f"calibrant.cli.{module}"), function)(arguments) or 0)
    except InputError as error:
        return _say(str(error), BAD_INPUT)
    except BrokenPipeError:
        return 0
    except (RunError, OSError) as error:
        return _say(describe_failure(error), FAILED)
    except KeyboardInterrupt as stop:
        code = TERMINATED if isinstance(stop, _Terminated) else INTERRUPTED
        return _say("interrupted; finished steps are kept, and the same command goes on from there", code)


def main() -> NoReturn:
    # Imports and datasets make millions of objects that all live on, and each collection would walk them again.
    gc.set_threshold(100_000)
    keep_freed_memory()
    keep_libraries_quiet()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A scheduler's locale is often ASCII, which cannot hold users' texts.
        sys.stdout.reconfigure(encoding=sys.stdout.encoding if sys.stdout.isatty() else "utf-8", errors="replace")
    signal.signal(signal.SIGTERM, _terminate)
    code = dispatch(sys.argv[1:])
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        pass
    except OSError as error:
        code = _say(f"cannot write the output ({error.strerror})", code or FAILED)
    finally:
        # An interrupted step's thread would hold up a normal exit, and its work is safe to drop.
        os._exit(code)


def _terminate(*_: object) -> NoReturn:
    # A second one would cut the cleaning short. Not SIG_IGN, which child processes inherit.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise _Terminated


def _say(message: str, code: int) -> int:
    print(f"calibrant: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)
    return code
