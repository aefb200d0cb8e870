"""`push` and `pull`: names and blobs from one store into another."""
