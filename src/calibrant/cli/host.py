"""`calibrant host`. Like `predict`, it needs only the light runtime."""

import warnings
from argparse import Namespace
from contextlib import suppress

from calibrant import api
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note


def host(arguments: Namespace) -> None:
    # A signal is how a server is meant to end.
    with suppress(KeyboardInterrupt), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        api.host(**options_of(arguments), say=note)
    note("Stopped")
