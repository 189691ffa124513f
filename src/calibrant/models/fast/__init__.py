"""Quicker ways to the same results. All use of torch's private operators is here."""
