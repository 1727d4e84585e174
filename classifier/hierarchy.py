"""The hierarchy of a scheme's codes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property


def count_digits(code: str) -> int:
    """Return the number of digits in `code`: 0 for "K", 4 for "64.19"."""
    return sum(character.isdigit() for character in code)


@dataclass(frozen=True)
class CodeTree:
    """Every code of a scheme, as displayed, with its parent and its title.

    >>> tree = CodeTree.from_prefixes(["6419", "6420", "6511"], min_length=2)
    >>> tree.get_path("6419")
    ('64', '641', '6419')
    """

    parents: Mapping[str, str | None]
    titles: Mapping[str, str]
    phrases: Sequence[tuple[str, str]] = ()
    """(code, text) pairs from the scheme's notes and index."""
    non_trading: frozenset[str] = frozenset()
    """Codes that are never learned, suggested or flagged."""

    @classmethod
    def from_prefixes(cls, codes: Iterable[str], min_length: int = 2) -> CodeTree:
        """Build an untitled tree of the prefixes of `codes`, from `min_length` characters up."""
        parents: dict[str, str | None] = {}
        for code in sorted(set(codes)):
            for length in range(min(min_length, len(code)), len(code) + 1):
                parents[code[:length]] = code[: length - 1] if length > min_length else None
        return cls(parents, {})

    @cached_property
    def _paths(self) -> dict[str, tuple[str, ...]]:
        paths = {}
        for code in self.parents:
            path = [code]
            while (parent := self.parents.get(path[-1])) is not None:
                if parent in path:
                    raise ValueError(f"Code {parent} is its own ancestor.")
                path.append(parent)
            paths[code] = tuple(reversed(path))
        return paths

    def get_path(self, code: str) -> tuple[str, ...]:
        """Return the codes from the top level down to `code`. An unknown code has no ancestors."""
        return self._paths.get(code, (code,))

    @cached_property
    def leaves(self) -> tuple[str, ...]:
        """The trading codes that have no children, sorted."""
        return tuple(sorted(set(self.parents) - set(self.parents.values()) - self.non_trading))

    def truncate_code(self, code: str, level: int | None) -> str:
        """Return the ancestor of `code` that has `level` digits, or `code` if `level` is None.

        Where a branch skips the level, as a zero-padded class does, it is the next code below.
        """
        if level is None:
            return code
        return next((node for node in self.get_path(code) if count_digits(node) >= level), code)
