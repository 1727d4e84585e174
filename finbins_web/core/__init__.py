"""Exceptions, SQL helpers and advisory locks that every app may import."""
