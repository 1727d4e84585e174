from datetime import date

import polars as pl
from django.db import transaction
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from finbins_web.core.sql import fetch_rows
from finbins_web.register.models import Coding, Feature, Firm, SurveyReturn
from finbins_web.register.schemes import select_scheme
from finbins_web.register.services.firms import combine_rows, merge_firms

FIGURES = ["figure:a", "figure:b"]
SCHEMA = {
    "firm_id": pl.String,
    "period": pl.Date,
    "name": pl.String,
    "code": pl.String,
    "category:region": pl.String,
    **dict.fromkeys(FIGURES, pl.Float64),
}
AMOUNTS = st.sampled_from([None, 0.0, 1.5, 7.0])
ROWS = st.lists(
    st.tuples(
        st.sampled_from(["x", "y"]),
        st.sampled_from([None, date(2019, 12, 31), date(2020, 12, 31)]),
        st.sampled_from([None, "Old", "New"]),
        st.sampled_from([None, "64191", "65110"]),
        st.sampled_from([None, "North", "South"]),
        AMOUNTS,
        AMOUNTS,
    ),
    min_size=1,
    unique_by=lambda row: row[:2],
)


def create_frame(rows):
    return pl.DataFrame(rows, SCHEMA, orient="row").with_row_index("line")


def test_combine_rows_takes_latest_values_and_stores_nothing(db):
    rows = [
        ("x", None, None, None, "South", None, 9.0),
        ("x", date(2020, 12, 31), "New", None, "North", 3.0, 4.0),
        ("x", date(2019, 12, 31), "Old", "64191", None, 1.0, None),
    ]
    with combine_rows(create_frame(rows), FIGURES) as firms:
        returns = fetch_rows("SELECT period, figure_ids, amounts FROM preview_returns ORDER BY 1")
    assert firms["name", "code", "category:region"].rows() == [("New", "64191", "South")]
    assert returns == [(date(2019, 12, 31), [0], [1.0]), (date(2020, 12, 31), [0, 1], [3.0, 9.0])]
    assert (Firm.objects.count(), Feature.objects.count()) == (0, 0)


def test_combine_rows_equals_a_merge_of_new_firms(db):
    scheme = select_scheme(name=None)

    @seed(1)
    @settings(max_examples=30, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(ROWS)
    def check_rows(rows):
        frame = create_frame(rows)
        with combine_rows(frame, FIGURES) as firms:
            previewed = fetch_rows("SELECT reference, period, amounts FROM preview_returns")
        with transaction.atomic():
            merge_firms([frame], scheme=scheme, reason="", client="client")
            returns = SurveyReturn.objects.filter(superseded_at=None)
            codes = dict(Coding.objects.values_list("firm_id", "code__code"))
            assert sorted(previewed) == sorted(
                returns.values_list("firm__reference", "period", "amounts")
            )
            assert firms["firm_id", "name", "code", "category:region"].rows() == [
                (f.reference, f.name or None, codes.get(f.pk), f.categories.get("region"))
                for f in Firm.objects.order_by("pk")
            ]
            transaction.set_rollback(True)

    check_rows()
