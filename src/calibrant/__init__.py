"""Measure and mend the confidence of text classifiers.

The public Python surface is `calibrant.metrics`, `calibrant.calibrators` and `calibrant.distances`.
"""

from calibrant._environment import keep_libraries_offline

__version__ = "0.1.0"

keep_libraries_offline()
