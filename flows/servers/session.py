"""A Prefect server for the length of a block, in a process that is left as it was found."""

import logging
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module

from calibrant._environment import keep_libraries_quiet
from calibrant.flows.servers.prefect_server import PrefectServer
from calibrant.storage.store import Store

_SECONDS_TO_SEND = 10


@contextmanager
def prefect_session(store: Store, port: int | None = None) -> Iterator[PrefectServer]:
    """Points Prefect at the server that the user has configured, or else starts the store's own on `port`.

    The server boots while the block does other work: call its `wait` before the first flow. Import flows inside the
    block, since importing Prefect takes over the process's logging, which this undoes.
    """
    with _environment_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        keep_libraries_quiet()
        with PrefectServer(store, port) as server, _prefect_kept_off_the_console():
            from prefect.context import SettingsContext, get_settings_context
            from prefect.settings import Settings

            _close_connections()
            # Prefect read its settings when it was imported, before the server had an address.
            with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
                try:
                    yield server
                finally:
                    _close_connections()


@contextmanager
def _environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _prefect_kept_off_the_console() -> Iterator[None]:
    """Its logs still reach its UI."""
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    import_module("prefect.main")
    root.handlers = handlers
    root.setLevel(level)
    with ExitStack() as stack:

        def change(name: str, attribute: str, value: object) -> None:
            logger = logging.getLogger(name)
            stack.callback(setattr, logger, attribute, getattr(logger, attribute))
            setattr(logger, attribute, value)

        if not handlers:
            # Python prints a record that finds no handler, which only our own warnings should be.
            change("root", "handlers", [logging.NullHandler()])
            change("calibrant", "handlers", logging.getLogger("calibrant").handlers or [logging.lastResort])
        for name in ("prefect", "prefect._internal"):
            change(name, "handlers", [logging.NullHandler()])
            change(name, "propagate", False)
        change("distributed", "disabled", True)
        yield


def _close_connections() -> None:
    """Sends the logs and events still queued. Their senders would otherwise stay tied to one server's address."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread, because under a notebook's event loop `drain_all` returns without waiting.
    with ThreadPoolExecutor(1) as thread:
        for sender in (EventsWorker, APILogWorker):
            thread.submit(sender.drain_all, _SECONDS_TO_SEND, at_exit=False).result()
