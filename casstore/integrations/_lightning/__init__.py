"""The implementation of `casstore.integrations.lightning`."""
