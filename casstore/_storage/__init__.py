"""Where files live: the directory, its locks, and the trees of objects and manifests in it."""
