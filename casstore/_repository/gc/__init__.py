"""Garbage collection: finds the chunks that no name references, and removes them safely."""
