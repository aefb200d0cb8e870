"""Reads into GPU memory, and hashing and decoding there. CuPy is imported on first use."""
