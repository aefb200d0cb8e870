"""The back ends that hold a store's files: a directory, or a bucket with a local cache."""
