"""Converts between a program's values and the trees of nodes that manifests store."""
