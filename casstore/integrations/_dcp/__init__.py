"""What `casstore.integrations.torch` is made of."""
