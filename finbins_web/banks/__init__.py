"""Studies of banks' business models."""
