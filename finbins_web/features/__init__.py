"""The feature store: what was known about each firm, and from when."""
