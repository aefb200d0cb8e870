"""Read-only reports on a whole store: `check()`, `stats()`, `casstore du` and `casstore doctor`."""
