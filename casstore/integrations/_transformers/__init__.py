"""The implementation of `casstore.integrations.transformers`."""
