"""The one reader, validator and writer of users' tabular files."""
