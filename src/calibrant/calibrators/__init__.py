"""Post-hoc calibrators on arrays, in scikit-learn's style. None changes the predicted label."""

from calibrant.calibrators._base import Calibrator, Detector, TopLabelCalibrator
from calibrant.calibrators._dac import Dac
from calibrant.calibrators._ece_temperature import EceTemperatureScaling, TrafficTemperatureScaling
from calibrant.calibrators._temperature import TemperatureScaling
from calibrant.calibrators._uncalibrated import Uncalibrated

__all__ = [
    "Calibrator",
    "Dac",
    "Detector",
    "EceTemperatureScaling",
    "TemperatureScaling",
    "TopLabelCalibrator",
    "TrafficTemperatureScaling",
    "Uncalibrated",
]
