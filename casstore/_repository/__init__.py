"""A store as a set of objects and manifests: transactions, snapshots, collection and transfers."""
