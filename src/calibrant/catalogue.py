"""The classifiers, methods and distances that a suite can name. Each loads on first use, so listing them is quick."""

from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from calibrant.errors import InputError, one_line, unknown_name
from calibrant.signals import Signal

if TYPE_CHECKING:
    from calibrant.calibrators import Detector
    from calibrant.classifiers.base import Classifier
    from calibrant.distances import Distance

T = TypeVar("T")


class Registry(Generic[T]):
    """Built-in parts, plus those that other packages declare under the entry-point `group`."""

    def __init__(self, kind: str, group: str, built_in: dict[str, str]) -> None:
        self.kind = kind
        self._group = group
        self._built_in = built_in

    @cached_property
    def _entries(self) -> dict[str, EntryPoint]:
        ours = {name: EntryPoint(name, target, self._group) for name, target in self._built_in.items()}
        theirs = {entry.name: entry for entry in entry_points(group=self._group) if entry.name not in ours}
        return ours | theirs

    def names(self) -> list[str]:
        return list(self._entries)

    def get(self, name: str) -> T:
        try:
            return cast(T, self._entry(name).load())
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"the {self.kind} {name!r} does not load ({one_line(error)}); reinstall its package"
            ) from error

    def identity(self, name: str) -> str:
        """What goes into an artifact's key: a new release of a plugin may give new results."""
        package = self._entry(name).dist
        return f"{name}@{package.name}=={package.version}" if package else name

    def _entry(self, name: str) -> EntryPoint:
        if name not in self._entries:
            raise unknown_name(self.kind, name, self._entries)
        return self._entries[name]


# By the key that marks an entry of `models` as being of that kind.
CLASSIFIERS: "Registry[type[Classifier]]" = Registry(
    "kind of classifier",
    "calibrant.classifiers",
    {
        "predictions": "calibrant.classifiers.predictions:Predictions",
        "outputs": "calibrant.classifiers.outputs:Outputs",
        "id": "calibrant.classifiers.network:Network",
    },
)

METHODS: "Registry[type[Detector]]" = Registry(
    "method",
    "calibrant.calibrators",
    {
        "uncalibrated": "calibrant.calibrators:Uncalibrated",
        "ts": "calibrant.calibrators:TemperatureScaling",
        "ts_ece": "calibrant.calibrators:EceTemperatureScaling",
        "ts_ece_traffic": "calibrant.calibrators:TrafficTemperatureScaling",
        "dac": "calibrant.calibrators:Dac",
        "dac_plus": "calibrant.calibrators:DacPlus",
        "ts_dac": "calibrant.calibrators:TemperatureThenDac",
        "density_ts": "calibrant.calibrators:DensityAwareTemperature",
        "platt": "calibrant.calibrators:Platt",
        "platt_traffic": "calibrant.calibrators._top_label:TrafficPlatt",
        "isotonic": "calibrant.calibrators:Isotonic",
        "energy": "calibrant.calibrators:Energy",
        "entropy": "calibrant.calibrators:Entropy",
        "knn": "calibrant.calibrators._baselines:RawNeighbours",
        "mahalanobis": "calibrant.calibrators._baselines:RawMahalanobis",
        "mahalanobis_normalised": "calibrant.calibrators._baselines:RawNormalisedMahalanobis",
        "mahalanobis_relative": "calibrant.calibrators._baselines:RawRelativeMahalanobis",
    },
)

DISTANCES: "Registry[type[Distance]]" = Registry(
    "distance",
    "calibrant.distances",
    {
        "knn": "calibrant.distances:NearestNeighbours",
        "knn_whitened": "calibrant.distances:WhitenedNeighbours",
        "gmm": "calibrant.distances:GaussianMixture",
        "mahalanobis": "calibrant.distances:Mahalanobis",
        "mahalanobis_normalised": "calibrant.distances:NormalisedMahalanobis",
        "mahalanobis_relative": "calibrant.distances:RelativeMahalanobis",
    },
)

# What a method's name means for traffic, for given scores, or beside a reference encoder. `Spec` chooses among them.
_OTHER_FORMS = {
    "DacPlusWithReference": "_dac_plus_reference",
    **dict.fromkeys(("TrafficPlatt", "GivenChance", "GivenScore", "ScorePlatt"), "_top_label"),
}


def load_method(name: str, path: Path) -> "Detector":
    """The method that was fitted under `name` and saved to `path`."""
    from calibrant.estimator import saved_type

    kind, saved = METHODS.get(name), saved_type(path)
    if saved != kind.__name__ and saved in _OTHER_FORMS:
        kind = resolve_name(f"calibrant.calibrators.{_OTHER_FORMS[saved]}:{saved}")
    return kind.load(path)


def distance_signal(name: str, options: Mapping[str, Any]) -> Signal:
    """Options at their defaults are left out, so that spelling one out recomputes nothing."""
    defaults = DISTANCES.get(name)().get_params()
    return Signal(name, options=tuple((key, value) for key, value in options.items() if value != defaults[key]))
