"""Post-hoc calibrators on arrays, in scikit-learn's style. None changes the predicted label."""

from calibrant.calibrators._base import Calibrator, Detector, FitRows, Sample, TopLabelCalibrator
from calibrant.calibrators._baselines import Energy, Entropy, Uncalibrated
from calibrant.calibrators._dac import Dac, TemperatureThenDac
from calibrant.calibrators._dac_plus import DacPlus
from calibrant.calibrators._temperature import (
    DensityAwareTemperature,
    EceTemperatureScaling,
    TemperatureScaling,
    TrafficTemperatureScaling,
)
from calibrant.calibrators._top_label import Isotonic, Platt

__all__ = [
    "Calibrator",
    "Dac",
    "DacPlus",
    "DensityAwareTemperature",
    "Detector",
    "EceTemperatureScaling",
    "Energy",
    "Entropy",
    "FitRows",
    "Isotonic",
    "Platt",
    "Sample",
    "TemperatureScaling",
    "TemperatureThenDac",
    "TopLabelCalibrator",
    "TrafficTemperatureScaling",
    "Uncalibrated",
]
