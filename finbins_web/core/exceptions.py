"""Exceptions whose messages are shown to users."""


class FinBinsError(Exception):
    """An operation was rejected. The message names the cause and the remedy."""


class InvalidInputError(FinBinsError):
    """A file, argument or request is invalid, and retrying it unchanged cannot succeed."""


class ConflictError(FinBinsError):
    """The operation conflicts with the stored state, such as a concurrent change."""
