"""Writes to the register. Files, the API and coders all go through these functions."""
