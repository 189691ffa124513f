"""`calibrant certify`."""

from argparse import Namespace

from calibrant import api
from calibrant.calibration.summaries import described, no_threshold
from calibrant.cli.arguments import options_of
from calibrant.cli.output import note, say
from calibrant.errors import FAILED


def certify(arguments: Namespace) -> int:
    done = api.certify(**options_of(arguments))
    note(*done.notes)
    if done.certificate is None:
        return 0
    if not done.certificate.certified:
        note(no_threshold(done.certificate))
        return FAILED
    say(*described(done.certificate))
    say(f"Wrote {done.folder}" if done.folder else "Nothing was written; add --out FOLDER for the new export.")
    return 0
