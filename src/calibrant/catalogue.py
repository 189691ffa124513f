"""The calibrators and distances that a suite can name. Each is one file and one line here."""

from typing import TYPE_CHECKING

from calibrant.registry import Registry

if TYPE_CHECKING:
    from calibrant.calibrators import Detector
    from calibrant.distances import Distance

METHODS: "Registry[type[Detector]]" = Registry(
    "method",
    "calibrant.calibrators",
    {
        "uncalibrated": "calibrant.calibrators:Uncalibrated",
        "ts": "calibrant.calibrators:TemperatureScaling",
        "ts_ece": "calibrant.calibrators:EceTemperatureScaling",
        "ts_ece_traffic": "calibrant.calibrators:TrafficTemperatureScaling",
        "dac": "calibrant.calibrators:Dac",
    },
)

DISTANCES: "Registry[type[Distance]]" = Registry(
    "distance",
    "calibrant.distances",
    {
        "knn": "calibrant.distances:NearestNeighbours",
        "gmm": "calibrant.distances:GaussianMixture",
        "mahalanobis": "calibrant.distances:Mahalanobis",
        "mahalanobis_normalised": "calibrant.distances:NormalisedMahalanobis",
        "mahalanobis_relative": "calibrant.distances:RelativeMahalanobis",
    },
)
