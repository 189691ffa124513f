"""Code that is not calibrant's: a user's own file, as in `mine.py:Shrink`, or an installed package's entry point."""
