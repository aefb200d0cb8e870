"""The implementation of `casstore.integrations.torch`."""
