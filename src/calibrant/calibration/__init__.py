"""The one way from a model's outputs to a calibrator, its figures, the choice of method and a certificate."""
