"""`calibrant store merge`: takes another store's runs, and pools the parts of a grid."""
