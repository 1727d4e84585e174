"""File formats. Each yields a header and batches of cells as text."""
