"""The Prefect server of a command: a team's, configured as Prefect's own tools are, or else the store's."""

import logging
import os
import re
import secrets
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from calibrant._environment import keep_libraries_quiet, set_defaults
from calibrant.errors import InputError, one_line, without_secrets
from calibrant.flows.servers.services import HOST, Service, free_port, python_module, web_app
from calibrant.storage.files import copy_empty_database, keep_empty_database, sqlite_uri
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from prefect.settings import Settings

_SERVER_SETTINGS = {
    # With the server's own defaults, most task records of a quick run are lost when it stops.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    # A deployment's slot is in the database, so a lease in memory would leave it taken for ever after a stop.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # So that the UI asks its own origin, also as localhost or through a tunnel.
    "PREFECT_SERVER_UI_API_URL": "/api",
}
# A server that lasts for one command has no worker, so it need not look after schedules, blocks or other runs.
_IDLE = "SCHEDULER LATE_RUNS FOREMAN CANCELLATION_CLEANUP PAUSE_EXPIRATIONS REPOSSESSOR CLEANUP_RECONCILER"
_FOR_ONE_COMMAND = {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE.split()}
_FOR_ONE_COMMAND["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
_SECONDS_TO_SEND = 10


class PrefectServer(Service):
    """Sets Prefect's variables in this process's environment, so make it through `prefect_session`.

    Attributes:
        is_own: Whether this is the store's own server, started here.
        url: Where people watch it, without any credentials.
    """

    def __init__(self, store: Store, port: int | None = None) -> None:
        settings = _users_settings()
        self.is_own = not settings.api.url
        # Two servers that create one database at once both fail.
        self._starting = FileLock(store.work / "prefect.lock")
        self._migrated = store.root / "prefect" / f"migrated-{version('prefect')}"
        self._database, self._is_new = self._migrated.with_name("prefect.db"), False
        command = None
        if self.is_own:
            _check_proxies(HOST)
            set_defaults({} if port else _FOR_ONE_COMMAND)
            self._starting.acquire()
            port = free_port(port)
            self.url = f"http://{HOST}:{port}"
            _use_own(store, f"{self.url}/api")
            if not self._database.exists():
                self._migrated.unlink(missing_ok=True)
                self._is_new = not copy_empty_database("prefect", self._database)
                if not self._is_new:
                    self._migrated.touch()
            # Finding that there is nothing to migrate takes a quarter of its start.
            os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = str(not self._migrated.exists())
            command = web_app("prefect", port)
        else:
            self.url = without_secrets(str(settings.ui_url))
            _hand_down(settings)
        self._api_url = os.environ["PREFECT_API_URL"].rstrip("/")
        super().__init__(store, "prefect", command, python_module("calibrant.flows.servers.recovery", str(store.root)))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._starting.release()

    def wait(self) -> None:
        """Returns when the server answers. Raises InputError if a team's server is down or refuses us."""
        if self.is_own:
            self.wait_for(f"{self._api_url}/health")
            if self._is_new:
                # That table would hold the key with which it encrypts secrets.
                keep_empty_database("prefect", self._database, "configuration")
                self._is_new = False
            self._migrated.touch()
            self._starting.release()
        elif refusal := refusal_by_prefect():
            raise InputError(refusal)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Only our own warnings reach the console, and the proxy settings are usable. The process is as before after it."""
    with _environment_restored(), warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        keep_libraries_quiet()
        _check_proxies()
        if not logging.getLogger().handlers:
            # Python prints a record that finds no handler.
            _change(stack, "root", "handlers", [logging.NullHandler()])
            _change(stack, "calibrant", "handlers", logging.getLogger("calibrant").handlers or [logging.lastResort])
        yield


@contextmanager
def prefect_session(store: Store, port: int | None = None) -> Iterator[PrefectServer]:
    """Points Prefect at the server that the user has configured, or else starts the store's own on `port`.

    Without a `port`, that one keeps no schedules. It boots while the block does other work: call its `wait` before
    the first flow. Import flows inside the block, since importing Prefect takes over the process's logging, which this
    undoes.
    """
    with quiet_libraries(), PrefectServer(store, port) as server, _prefect_kept_off_the_console():
        from prefect.context import SettingsContext, get_settings_context
        from prefect.settings import Settings

        close_connections()
        # Prefect read its settings when it was imported, before the server had an address.
        with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
            try:
                yield server
            finally:
                close_connections()


def password_file(store: Store) -> Path:
    """Every server on the store's database asks for this password, since a worker runs what any of them accepts."""
    return store.root / "prefect" / "password"


def uses_own_server(store: Store) -> bool:
    """Whether this process reports to the store's own server, as a command or its worker's run."""
    return os.environ.get("PREFECT_HOME") == str(store.root / "prefect")


def refusal_by_prefect() -> str | None:
    """Why the configured server cannot be used from this process, with the remedy."""
    import httpx
    from prefect import get_client
    from prefect.settings import get_current_settings, temporary_settings

    address = without_secrets(str(get_current_settings().api.url))
    try:
        with temporary_settings({"client.max_retries": 0}), get_client(sync_client=True) as client:
            # Not /health, which answers without credentials.
            client.request("POST", "/flows/count")
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
            return (
                f"the Prefect server at {address} refused the credentials; "
                "set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud"
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error) or isinstance(error, OSError):
            return (
                f"the certificate of the Prefect server at {address} cannot be checked ({one_line(error, 80)}); "
                "set PREFECT_API_SSL_CERT_FILE to its authority's file"
            )
        return (
            f"no Prefect server answers at {address} ({one_line(error, 80)}); "
            "start it, or set PREFECT_API_URL to nothing to use a local one"
        )
    return None


def _users_settings() -> "Settings":
    """From variables, .env, prefect.toml or a profile, as they are now, unless the caller has overridden them."""
    from prefect import context
    from prefect.settings import Settings

    current = context.get_settings_context()
    return Settings() if current is context.GLOBAL_SETTINGS_CONTEXT else current.settings


def _password(store: Store) -> str:
    path = password_file(store)
    if not path.exists() or not path.read_text().strip():
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        # It lets one run code as the worker's user, so only those who may write the store may read it.
        path.touch(0o600 | (store.root.stat().st_mode & 0o022) << 1)
        path.write_text(f"calibrant:{secrets.token_hex(24)}")
    return path.read_text().strip()


def _use_own(store: Store, api_url: str) -> None:
    set_defaults(_SERVER_SETTINGS)
    os.environ |= {"PREFECT_HOME": str(store.root / "prefect"), "PREFECT_API_URL": api_url}
    os.environ["PREFECT_SERVER_API_AUTH_STRING"] = os.environ["PREFECT_API_AUTH_STRING"] = _password(store)
    # The store's home has no profiles.
    os.environ.pop("PREFECT_PROFILE", None)
    # Under this name it overrules any other database that the environment names.
    os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = sqlite_uri(store.root / "prefect/prefect.db", "+aiosqlite")


def _check_proxies(*direct: str) -> None:
    """Adds `direct` to NO_PROXY, and writes that as Prefect's client reads it. Raises InputError for a bad proxy."""
    import httpx

    listed = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").replace(" ", "").split(",")
    # httpx fails on an IPv6 address in brackets, and on a range of them.
    hosts = [re.sub(r"^\[(.*)](:\d+)?$", r"\1", host) for host in listed if host and not re.match(r".*:.*:.*/", host)]
    # Other clients take a star to mean every host only when it stands alone.
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "*" if "*" in hosts else ",".join([*hosts, *direct])
    try:
        # It sends nothing, so it need load no certificates.
        httpx.Client(verify=False).close()
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise InputError(
            f"the proxy settings cannot be used ({one_line(error, 120)}); give HTTP_PROXY, HTTPS_PROXY and ALL_PROXY "
            "an http://, https:// or socks5:// address, or set NO_PROXY to *"
        ) from error


def _hand_down(settings: "Settings") -> None:
    """Workers start in other folders, where they would find neither .env, prefect.toml nor a relative path."""
    os.environ |= settings.to_environment_variables(exclude_unset=True)
    if certificate := settings.api.ssl_cert_file:
        os.environ["PREFECT_API_SSL_CERT_FILE"] = str(Path(certificate).expanduser().resolve())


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
        for name in ("prefect", "prefect._internal"):
            _change(stack, name, "handlers", [logging.NullHandler()])
            _change(stack, name, "propagate", False)
        _change(stack, "distributed", "disabled", True)
        yield


def _change(stack: ExitStack, name: str, attribute: str, value: object) -> None:
    """An attribute of a logger, until `stack` closes."""
    logger = logging.getLogger(name)
    stack.callback(setattr, logger, attribute, getattr(logger, attribute))
    setattr(logger, attribute, value)


def close_connections() -> None:
    """Sends the logs and events still queued. Their senders would otherwise stay tied to one server's address."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread, because under a notebook's event loop `drain_all` returns without waiting.
    with ThreadPoolExecutor(1) as thread:
        for sender in (EventsWorker, APILogWorker):
            thread.submit(sender.drain_all, _SECONDS_TO_SEND, at_exit=False).result()
