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
        "dac_plus": "calibrant.calibrators:DacPlus",
        "ts_dac": "calibrant.calibrators:TemperatureThenDac",
        "density_ts": "calibrant.calibrators:DensityAwareTemperature",
        "platt": "calibrant.calibrators:Platt",
        "platt_traffic": "calibrant.calibrators._top_label:TrafficPlatt",
        "isotonic": "calibrant.calibrators:Isotonic",
        "energy": "calibrant.calibrators:Energy",
        "entropy": "calibrant.calibrators:Entropy",
        "knn": "calibrant.calibrators._scores:RawNeighbours",
        "mahalanobis": "calibrant.calibrators._scores:RawMahalanobis",
        "mahalanobis_normalised": "calibrant.calibrators._scores:RawNormalisedMahalanobis",
        "mahalanobis_relative": "calibrant.calibrators._scores:RawRelativeMahalanobis",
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
