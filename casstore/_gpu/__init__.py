"""Loads into GPU memory, saves from it, and hashes on the GPU. CuPy is imported on first use."""
