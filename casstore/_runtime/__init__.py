"""Threads, cancellation and budgets. All of it is made anew in a forked child."""
