"""Copies values to another name or into another store."""
