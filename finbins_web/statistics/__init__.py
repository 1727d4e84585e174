"""Totals by code and by financial sub-sector, and the flows between codes."""
