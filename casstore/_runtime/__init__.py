"""Threads, cancellation, progress, locks, and the calls that only some operating systems have."""
