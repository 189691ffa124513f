"""The kinds of classifier. Each is one file here and one line in `calibrant.catalogue.CLASSIFIERS`."""
