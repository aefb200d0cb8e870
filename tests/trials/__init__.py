"""Tries to make casstore lose data. The tests run a short form of each trial."""
