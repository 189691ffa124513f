"""The suite that `run` and `plan` are given."""

import inspect
from argparse import Namespace

from calibrant.suites.loading import suite_from_options
from calibrant.suites.schema import Suite


def suite_of(arguments: Namespace) -> Suite:
    """Each flag is the option of the same name."""
    options = inspect.signature(suite_from_options).parameters
    return suite_from_options(**{name: getattr(arguments, name) for name in options})
