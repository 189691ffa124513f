"""The kinds of classifier. Each is one file here and one line in `calibrant.catalogue.CLASSIFIERS`."""

from calibrant.classes import Classes
from calibrant.classifiers.base import Checkpoint, Classifier, Planning, SavedCheckpoint
from calibrant.deploy.runtime.manifest import Origin

__all__ = ["Checkpoint", "Classes", "Classifier", "Origin", "Planning", "SavedCheckpoint"]
