"""The built-in layers, one file for each family."""
