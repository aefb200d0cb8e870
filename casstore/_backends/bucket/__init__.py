"""The back end for object storage. obstore is imported only when a bucket is opened."""
