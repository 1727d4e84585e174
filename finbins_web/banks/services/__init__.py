"""Writes: filings, studies and placements."""
