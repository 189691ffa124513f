"""What a model said about sets of rows, wherever that is kept, and the signals measured on it."""
