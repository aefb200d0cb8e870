"""Saves and loads values, which are trees of arrays and plain data."""
