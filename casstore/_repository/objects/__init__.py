"""Blobs and chunks: files that are named by the digest of their content."""
