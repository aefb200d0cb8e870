"""`Store`, `AsyncStore`, and the blocking pipelines under both."""
