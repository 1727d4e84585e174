"""Cell parsers, one for each column type of `tables.schema`."""
