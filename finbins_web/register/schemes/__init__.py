"""Schemes: built in, from a code list, or the register's own codes."""

from finbins_web.register.schemes.builder import BUILT_IN_SCHEMES
from finbins_web.register.schemes.code_lists import load_code_list, load_index
from finbins_web.register.schemes.index import (
    SchemeIndex,
    build_code_tree,
    get_code_type,
    get_scheme_index,
)
from finbins_web.register.schemes.selection import (
    OWN_SCHEME_KEY,
    get_or_create_scheme,
    select_scheme,
)
from finbins_web.register.schemes.storage import get_or_create_code_ids

__all__ = [
    "BUILT_IN_SCHEMES",
    "OWN_SCHEME_KEY",
    "SchemeIndex",
    "build_code_tree",
    "get_code_type",
    "get_or_create_code_ids",
    "get_or_create_scheme",
    "get_scheme_index",
    "load_code_list",
    "load_index",
    "select_scheme",
]
