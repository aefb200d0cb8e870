"""Saves and loads the values of a program, which are trees of arrays and plain data."""
