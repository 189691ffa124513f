"""The release, apart from the package's front, which imports the API."""

__version__ = "0.3.0"
