"""Converts between the values of a program and the trees of nodes that manifests store."""
