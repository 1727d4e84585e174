from contextlib import suppress

import pytest
from django.db import transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from finbins_web.register.schemes import (
    build_code_tree,
    get_or_create_code_ids,
    get_or_create_scheme,
    get_scheme_index,
)
from finbins_web.register.schemes.builder import (
    CodeEntry,
    SchemeBuilder,
    compute_depths,
    normalize_code,
)


@pytest.fixture
def own_scheme(db):
    return get_or_create_scheme("own")


@pytest.mark.parametrize(
    "path",
    ["01 011 0111", "64 64.1 64.19 64.19Z", "K K64 K641", "1 1.2 1.2.3", "Retail banking", "7"],
)
def test_own_scheme_uses_prefixes_as_levels(own_scheme, path):
    levels = (path,) if path[0] == "R" else tuple(path.split())
    get_or_create_code_ids(scheme=own_scheme, codes=[levels[-1]])
    assert build_code_tree(own_scheme).get_path(levels[-1]) == levels
    assert get_scheme_index(own_scheme).leaves == {levels[-1]}


def test_own_scheme_splits_code_for_later_file(own_scheme):
    first = get_or_create_code_ids(scheme=own_scheme, codes=["6419", "6420"])
    later = get_or_create_code_ids(scheme=own_scheme, codes=["64191", "6419"])
    assert later["6419"] == first["6419"]
    assert get_scheme_index(own_scheme).leaves == {"64191", "6420"}


def test_own_scheme_ignores_punctuation_and_case_except_in_outline_numbers(own_scheme):
    ids = get_or_create_code_ids(
        scheme=own_scheme, codes=["64.19", "6419", "bank", "Bank", "1.1", "11"]
    )
    assert ids["64.19"] == ids["6419"]
    assert ids["bank"] == ids["Bank"]
    assert ids["1.1"] != ids["11"]


def test_rolled_back_codes_are_not_cached(own_scheme):
    with suppress(KeyboardInterrupt), transaction.atomic():
        get_or_create_code_ids(scheme=own_scheme, codes=["10"])
        raise KeyboardInterrupt
    own_scheme.refresh_from_db()
    get_or_create_code_ids(scheme=own_scheme, codes=["20"])
    assert get_scheme_index(own_scheme).ids.keys() == {"20"}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("019.-/aZ é", min_size=1, max_size=8), max_size=8))
def test_builder_makes_valid_tree_from_any_codes(codes):
    builder = SchemeBuilder()
    for code in codes:
        if not builder.find_entry(code):
            builder.attach_to_prefixes(builder.add_entry(CodeEntry(code)))
    assert compute_depths(builder.entries).keys() == builder.entries.keys()
    assert len({normalize_code(code) for code in builder.entries}) == len(builder.entries)
    assert all(builder.find_entry(code) for code in codes)
