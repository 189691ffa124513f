"""The classifiers, methods, distances and metrics that a suite can name. Each loads on first use."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from calibrant.arrays import Floats, Integers
from calibrant.errors import InputError, describe_failure, unknown_name
from calibrant.plugins import checks, installed, own_files
from calibrant.plugins.names import PartName
from calibrant.signals import Signal

if TYPE_CHECKING:
    from calibrant.calibrators import Detector
    from calibrant.classifiers.base import Classifier
    from calibrant.deploy.runtime.answerers import Answerer
    from calibrant.distances import Distance

T = TypeVar("T")


class Registry(Generic[T]):
    """Built-in parts, those that other packages declare under the entry-point `group`, and those in users' files.

    `check` raises TypeError for an object that cannot serve as such a part.
    """

    def __init__(self, kind: str, group: str, check: Callable[[Any], None], built_in: dict[str, str]) -> None:
        self.kind = kind
        self._group = group
        self._check = check
        self._built_in = built_in
        self._loaded: dict[str, T] = {}

    @cached_property
    def _plugins(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in entry_points(group=self._group) if entry.name not in self._built_in}

    def names(self) -> list[str]:
        return [*self._built_in, *self._plugins]

    def pin(self, name: str, folder: Path) -> str:
        """The name that stands for the code as it is now, for a name that the user gave. A file is sought in `folder`.

        Nothing else reads a user's file, so a name from a store or an export cannot make one run.
        """
        if name in self._built_in:
            return name
        file, short, _ = PartName.parse(name)
        with self._loading(short):
            if file:
                pinned = own_files.pin((folder / Path(file).expanduser()).resolve(), short)
            else:
                pinned = installed.pin(self._plugin(short))
        self._loaded[pinned] = self._load(pinned)
        return pinned

    def get(self, name: str) -> T:
        if name in self._built_in and name not in self._loaded:
            self._loaded[name] = resolve_name(self._built_in[name])
        return self._loaded[name] if name in self._loaded else self._load(name)

    def identity(self, name: str) -> str:
        """What goes into an artifact's key. For code that is not ours it has the fingerprint, and never a path."""
        if name in self._built_in:
            return name
        parsed = PartName.parse(name)
        return str(parsed._replace(file=None)) if parsed.fingerprint else installed.pin(self._plugin(name))

    def _load(self, name: str) -> T:
        parsed = PartName.parse(name)
        with self._loading(parsed.short):
            if parsed.file and parsed.fingerprint:
                part = own_files.load(parsed)
            else:
                part = installed.load(self._plugin(parsed.unpinned), parsed.fingerprint)
            self._check(part)
        if parsed.fingerprint:
            self._loaded[name] = part
        return cast(T, part)

    def _plugin(self, name: str) -> EntryPoint:
        if name not in self._plugins:
            if re.fullmatch(r"\w+(\.py|[.:][A-Z]\w*|:\w+)", name):
                raise InputError(
                    f"unknown {self.kind} {name!r}; for your own code, write FILE.py:NAME, as in mine.py:Mine"
                )
            raise unknown_name(self.kind, name, self.names())
        return self._plugins[name]

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # others' code may raise anything
            raise InputError(f"the {self.kind} {name!r} does not load: {describe_failure(error)}") from error


# By the key that marks an entry of `models` as being of that kind.
CLASSIFIERS: "Registry[type[Classifier]]" = Registry(
    "kind of classifier",
    "calibrant.classifiers",
    checks.subclass_of("calibrant.classifiers.Classifier"),
    {
        "predictions": "calibrant.classifiers.predictions:Predictions",
        "outputs": "calibrant.classifiers.outputs:Outputs",
        "intents": "calibrant.classifiers.zero_shot:ZeroShot",
        "combine": "calibrant.classifiers.combined:Combined",
        "id": "calibrant.classifiers.network:Network",
        "endpoint": "calibrant.classifiers.llm:PromptedLlm",
    },
)

# By the name that an export knows them by. All but `custom` run in the light runtime.
ANSWERERS: "Registry[type[Answerer]]" = Registry(
    "answerer",
    "calibrant.answerers",
    checks.subclass_of("calibrant.deploy.runtime.answerers.Answerer"),
    {
        "combined": "calibrant.deploy.runtime.combined:CombinedAnswers",
        "model": "calibrant.deploy.runtime.answerers:OwnModel",
        "custom": "calibrant.classifiers.custom:CustomAnswerer",
        "table": "calibrant.deploy.runtime.answerers:GivenAnswers",
        "llm": "calibrant.deploy.runtime.llm:AskedLlm",
    },
)

METHODS: "Registry[type[Detector]]" = Registry(
    "method",
    "calibrant.calibrators",
    checks.estimator("calibrant.calibrators.Calibrator", "calibrant.calibrators.Detector"),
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
    checks.estimator("calibrant.distances.Distance"),
    {
        "knn": "calibrant.distances:NearestNeighbours",
        "knn_whitened": "calibrant.distances:WhitenedNeighbours",
        "gmm": "calibrant.distances:GaussianMixture",
        "mahalanobis": "calibrant.distances:Mahalanobis",
        "mahalanobis_normalised": "calibrant.distances:NormalisedMahalanobis",
        "mahalanobis_relative": "calibrant.distances:RelativeMahalanobis",
    },
)

METRICS: Registry[Callable[[Floats, Integers], float]] = Registry(
    "metric",
    "calibrant.metrics",
    checks.function_of("probabilities", "labels"),
    {"classwise_ece": "calibrant.metrics:classwise_ece"},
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
