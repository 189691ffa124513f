"""The kinds of classifier. Each is one file here and one line in `calibrant.catalogue.CLASSIFIERS`."""

from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning, SavedCheckpoint
from calibrant.classifiers.custom import CustomClassifier
from calibrant.deploy.runtime.answerers import Answerer
from calibrant.deploy.runtime.manifest import Origin, SavedAnswerer

__all__ = [
    "Answerer",
    "Checkpoint",
    "Classes",
    "Classifier",
    "CustomClassifier",
    "Origin",
    "Planning",
    "SavedAnswerer",
    "SavedCheckpoint",
]
