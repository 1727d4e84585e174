"""Feature search: which few figures, or ratios of them, best separate the codes (ONS, 2018)."""
