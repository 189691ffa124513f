"""Opens a saved method of any form."""

from pathlib import Path

from calibrant.calibrators import Detector
from calibrant.calibrators._dac_plus_reference import DacPlusWithReference
from calibrant.calibrators._given_scores import GivenChance, GivenScore, ScorePlatt
from calibrant.calibrators._top_label import TrafficPlatt
from calibrant.catalogue import METHODS
from calibrant.estimator import saved_type

# What a method's name means for traffic, for a table of predictions, or beside a reference encoder.
_OTHER_FORMS = {
    kind.__name__: kind for kind in (DacPlusWithReference, GivenChance, GivenScore, ScorePlatt, TrafficPlatt)
}


def load_method(name: str, path: Path) -> Detector:
    """The method that was fitted under `name` and saved to `path`."""
    stock, saved = METHODS.get(name), saved_type(path)
    kind: type[Detector] = stock if saved == stock.__name__ else _OTHER_FORMS.get(saved, stock)
    return kind.load(path)
