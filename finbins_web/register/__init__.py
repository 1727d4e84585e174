"""Schemes, codes, firms, their code history and their survey returns."""
