import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classifier.linking import RECORD_COLUMNS, find_candidate_pairs, link_records, normalize_records
from finbins_web.demo.synthetic.linkage import generate_linkage_data

LOCATION = ("1 High Street", "AB1 2CD", "")
FIRMS = [
    ("Harbour & Quay Lending Limited", *LOCATION),
    ("Kestrel Fund 1 LP", *LOCATION),
    ("Kestrel Fund 2 LP", *LOCATION),
    ("ABC Finance Ltd", *LOCATION),
    ("Old Name Ltd", "9 Mill Lane", "ZZ9 9ZZ", "00012345"),
]


def to_frame(rows):
    return pl.DataFrame(rows, dict.fromkeys(RECORD_COLUMNS, pl.String), orient="row")


def link_entry(*entry):
    return link_records(to_frame([entry]), to_frame(FIRMS)).select("firm", "is_match").rows()


@pytest.mark.parametrize(
    "name",
    [
        "HARBOUR AND QUAY LENDING LTD.",
        "Lending, Harbour & Quay (The)",
        "Harbuor & Quay Lending Ltd",
        "Harbour & Quay Lending Limted",
    ],
)
def test_link_records_ignores_abbreviations_word_order_and_typos(name):
    assert link_entry(name, "1 HIGH ST", "ab12cd", None) == [(0, True)]


def test_link_records_distinguishes_sister_companies():
    assert link_entry("Kestrel Fund 2 L.P.", *LOCATION) == [(2, True)]
    assert link_entry("Kestrel Fund 3 LP", *LOCATION) == []
    assert link_entry("Kestrel Fund LP", *LOCATION) == []


def test_link_records_prefers_company_number_to_name():
    assert link_entry("New Name plc", "", "", "12345") == [(4, True)]
    assert link_entry("Old Name Ltd", "9 Mill Lane", "ZZ9 9ZZ", "54321") == []


def test_link_records_returns_uncertain_pairs_as_candidates():
    assert link_entry("Harbour & Quay Lending Ltd", "7 Far Road", "XY7 8QQ", "") == [(0, False)]
    assert link_entry("ABD Finance Ltd", *LOCATION) == [(3, False)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.none() | st.text(max_size=12)] * 4), max_size=4))
def test_link_records_matches_entry_to_at_most_one_firm(rows):
    pairs = link_records(to_frame(rows), to_frame(rows))
    assert not pairs.filter("is_match")["entry"].is_duplicated().any()


def test_find_candidate_pairs_is_linear_in_firms_at_one_address():
    records = normalize_records(to_frame([(f"Nominee {i} Ltd", *LOCATION) for i in range(2000)]))
    assert find_candidate_pairs(records, records).height < 3 * records.height


def test_link_records_reaches_target_precision_and_recall_on_real_names(shared):
    names = pl.read_csv(shared / "data/text/uk_company_names.csv.gz")["text"].unique().sort()
    entries, firms = generate_linkage_data(
        names.str.to_uppercase().to_list()[:20_000], 3000, seed=2
    )
    matches = link_records(entries, firms).filter("is_match")
    correct_count = (matches["firm"] == entries["truth"].gather(matches["entry"])).sum()
    assert correct_count >= 0.99 * matches.height
    assert correct_count >= 0.95 * entries["truth"].count()
