"""Reads: ratios, eligible banks, paths and results."""
