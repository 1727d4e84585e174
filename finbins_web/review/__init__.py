"""Cases for coders, and their decisions."""
