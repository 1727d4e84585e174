import pytest

from finbins_web.core.exceptions import FinBinsError
from finbins_web.register.schemes import (
    build_code_tree,
    get_code_type,
    get_or_create_scheme,
    get_scheme_index,
    load_code_list,
    load_index,
)
from finbins_web.register.schemes.builder import read_published_titles
from finbins_web.tables.options import ReadOptions

pytestmark = pytest.mark.django_db

CODE_LIST = """code,parent,title,includes,excludes
K,,Finance,,
64,K,Financial services,,
641,64,Banking,,
6411,641,Central banks,issuing notes; holding reserves,"savings banks, see 6419"
6419,641,Other banks,,
642,64,Holding companies,,
"""


@pytest.fixture
def write_file(tmp_path):
    def write_file(text):
        path = tmp_path / "codes.csv"
        path.write_text(text)
        return {"path": path, "name": path.name, "options": ReadOptions()}

    return write_file


@pytest.fixture
def load_scheme(write_file):
    return lambda text: get_or_create_scheme("codes.csv", write_file(text)["path"])


def get_official_file(shared, name):
    return {"path": shared / "data" / name, "name": name, "options": ReadOptions()}


def test_code_list_gives_phrases_from_inclusions_only(load_scheme):
    scheme = load_scheme(CODE_LIST)
    tree = build_code_tree(scheme)
    assert tree.get_path("6411") == ("K", "64", "641", "6411")
    assert tree.leaves == ("6411", "6419", "642")
    assert tree.phrases == (("6411", "issuing notes"), ("6411", "holding reserves"))
    assert get_code_type(scheme).padded == {"642"}


@pytest.mark.parametrize(
    ("codes", "path"),
    [
        ("64.19 64 65", "64 64.19"),
        ("6419 6420", "64 642 6420"),
        ("6420 6419", "64 642 6420"),
        ("J 63 K 64 641", "K 64 641"),
        ("63 64 641 J K", "64 641"),
        ("1 1.1 1.10 11", "1 1.10"),
    ],
)
def test_code_list_without_parents_uses_prefixes(load_scheme, codes, path):
    tree = build_code_tree(load_scheme("Code\n" + "\n".join(codes.split())))
    assert tree.get_path(path.split()[-1]) == tuple(path.split())
    assert not {"J", "K"} & set(tree.leaves)


def test_code_list_adds_unlisted_parent(load_scheme):
    tree = build_code_tree(load_scheme("code,parent,title\n7011,701,Hotels\nX1,Leisure,Fairs\n"))
    assert (tree.get_path("7011"), tree.get_path("X1")) == (
        ("70", "701", "7011"),
        ("Leisure", "X1"),
    )


def test_code_list_of_uk_codes_gets_uk_tree(load_scheme):
    codes = [
        code for code in read_published_titles("uk-sic-2007") if len(code) == 5 and code < "02"
    ]
    scheme = load_scheme("code,parent\n" + "".join(f"{code},{code[:4]}\n" for code in codes))
    tree = build_code_tree(scheme)
    assert tree.get_path("01110") == ("A", "01", "011", "01110")
    assert tree.get_path("01621") == ("A", "01", "016", "0162", "01621")
    assert tree.titles["0162"] == "Support activities for animal production"
    assert tree.non_trading == {"74990", "98000", "99999"}
    assert "01110" in get_code_type(scheme).padded


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("code,parent\n10,30\n20,10\n30,20\n", "own ancestor"),
        ("code,parent\n10,10\n", "own ancestor"),
        ("code,title\n10,Food\n10,Drink\n", "line 3"),
        ("code,title\n64.19,Banks\n6419,Banks\n", "line 3: 6419 is listed already, as 64.19"),
        ("code,parent\n" + "".join(f"c{n},c{n + 1}\n" for n in range(50)), "40 levels"),
        ("title\nBanks\n", "no column for code"),
    ],
)
def test_code_list_rejects_invalid_tree(load_scheme, text, cause):
    with pytest.raises(FinBinsError, match=cause):
        load_scheme(text)


def test_load_code_list_is_idempotent(load_scheme, write_file):
    scheme = load_scheme(CODE_LIST)
    revision = scheme.revision
    counts = load_code_list(scheme=scheme, **write_file(CODE_LIST)).counts
    assert counts == {"rows": 6, "added": 0, "updated": 0}
    assert scheme.revision == revision


def test_load_code_list_updates_and_adds_without_erasing(load_scheme, write_file):
    scheme = load_scheme(CODE_LIST)
    before = get_scheme_index(scheme)
    load_code_list(scheme=scheme, **write_file("code,title\n64.11,The central bank\n64191,Banks\n"))
    after = get_scheme_index(scheme)
    assert before.ids.items() < after.ids.items()
    assert (after.titles["6411"], after.parents["6411"]) == ("The central bank", "641")
    assert after.leaves == {"6411", "64191", "642"}
    assert ("6411", "issuing notes") in build_code_tree(scheme).phrases


def test_load_code_list_rejects_another_schemes_list(write_file):
    scheme = get_or_create_scheme("nace-2")
    text = "code,title\n6420,Toys\n" + "".join(f"{4000 + n},Other\n" for n in range(30))
    with pytest.raises(FinBinsError, match="looks like another scheme: 30 of its 31"):
        load_code_list(scheme=scheme, **write_file(text))
    assert get_scheme_index(scheme).titles["64.20"] == "Activities of holding companies"


def test_load_index_adds_phrases_once(write_file):
    scheme = get_or_create_scheme("uk-sic-2007")
    text = "Phrase,SIC\nWheat growing,01.11\nBarley growing,01110\nWheat growing,01110\n"
    assert load_index(scheme=scheme, **write_file(text)).counts == {"rows": 3, "added": 2}
    revision = scheme.revision
    assert load_index(scheme=scheme, **write_file(text)).counts["added"] == 0
    assert scheme.revision == revision
    assert build_code_tree(scheme).phrases == (
        ("01110", "Barley growing"),
        ("01110", "Wheat growing"),
    )


def test_load_index_rejects_bad_code_unless_skipping(load_scheme, write_file):
    scheme = load_scheme(CODE_LIST.replace("issuing notes; holding reserves", ""))
    index = write_file("activity,code\nSavings bank,6419\nMint,6411\nRoofing,4399\n")
    with pytest.raises(FinBinsError, match="line 4"):
        load_index(scheme=scheme, **index)
    assert not build_code_tree(scheme).phrases
    loaded = load_index(scheme=scheme, **index | {"options": ReadOptions(skip_bad_rows=True)})
    assert loaded.counts["added"] == 2
    assert b"Roofing" in loaded.bad_rows


def test_official_uk_list_adds_notes_to_built_in_codes(shared):
    scheme = get_or_create_scheme("uk-sic-2007")
    before = get_scheme_index(scheme)
    for name in ("uk_sic_2007_companies_house", "uk_sic_2007"):
        loaded = load_code_list(scheme=scheme, **get_official_file(shared, f"schemes/{name}.csv"))
        assert not loaded.counts["added"]
    assert get_scheme_index(scheme).parents == before.parents
    assert ("65300", "retirement plans") in build_code_tree(scheme).phrases


@pytest.mark.parametrize(("key", "other"), [("nace-2.1", "nace_rev2"), ("nace-2", "nace_rev2_1")])
def test_load_code_list_rejects_other_nace_revision(shared, key, other):
    with pytest.raises(FinBinsError, match="another scheme"):
        load_code_list(
            scheme=get_or_create_scheme(key), **get_official_file(shared, f"schemes/{other}.csv")
        )


def test_companies_house_list_gives_whole_uk_tree(shared):
    listed = get_or_create_scheme(
        "list.csv", shared / "data/schemes/uk_sic_2007_companies_house.csv"
    )
    built_in = get_or_create_scheme("uk-sic-2007")
    assert get_scheme_index(listed).parents == get_scheme_index(built_in).parents
    assert get_code_type(listed).padded == get_code_type(built_in).padded


@pytest.mark.parametrize(
    ("name", "codes", "padded", "non_trading"),
    [("schemes/uk_sic_2007.csv", 1190, "0111", 3), ("schemes/nace_rev2.csv", 996, "01.11", 0)],
)
def test_official_lists_are_displayed_as_written(shared, name, codes, padded, non_trading):
    scheme = get_or_create_scheme(name, shared / "data" / name)
    index = get_scheme_index(scheme)
    assert (len(index.ids), len(index.non_trading)) == (codes, non_trading)
    assert padded in get_code_type(scheme).padded
