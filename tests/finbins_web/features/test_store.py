import numpy as np
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from finbins_web.core.sql import fetch_rows
from finbins_web.features.leakage import get_usable_features
from finbins_web.features.schema import create_sqlalchemy_engine
from finbins_web.features.selectors import get_snapshot_time, read_training_set
from finbins_web.features.services import refresh_features
from finbins_web.features.tables import metadata
from finbins_web.register.models import Code, CodeSource, Firm, Scheme
from finbins_web.register.services.codes import assign_codes

FILE = """firm_id,name,code,period,loans,deposits
a,Alpha,64191,2018,1,50
a,Alpha,64191,2020,8,
a,Alpha,64191,2019,3,
b,Beta,65110,2020,,4
c,Gamma,,2020,1,1
d,Dormant,99999,2020,1,1
"""


def read_current_training_set(as_of=None):
    return read_training_set(Scheme.get_current(), get_usable_features(), as_of)


def test_vector_has_latest_value_mean_and_last_change(import_text):
    import_text(FILE)
    firms, nan = read_current_training_set().firms, np.nan
    columns = [firms.figure_names.index(name) for name in ("loans", "deposits")]
    np.testing.assert_equal(firms.latest[:, columns], [[8, 50], [nan, 4]])
    np.testing.assert_equal(firms.means[:, columns], [[4, 50], [nan, 4]])
    np.testing.assert_equal(firms.changes[:, columns], [[5, nan], [nan, nan]])


def test_figures_view_shows_current_values(import_text):
    import_text(FILE)
    assert fetch_rows("""
        SELECT firm_id, figure, latest, mean, change FROM features.figures
        WHERE known_until IS NULL AND firm_id IN ('a', 'b') ORDER BY 1, 2
    """) == [
        ("a", "deposits", 50, 50, None),
        ("a", "loans", 8, 4, 5),
        ("b", "deposits", 4, 4, None),
    ]


def test_training_set_is_reproducible_as_of_snapshot(import_text):
    import_text(FILE)
    snapshot_time, before = get_snapshot_time(), read_current_training_set()
    import_text("firm_id,name,code,period,loans\na,Renamed,66110,2021,99\ne,New,64191,2021,1\n")
    reread = read_current_training_set(snapshot_time)
    assert (reread.codes, reread.firms.names) == (before.codes, before.firms.names)
    np.testing.assert_equal(reread.firms.latest, before.firms.latest)
    assert read_current_training_set().codes == ["66110", "65110", "64191"]


def test_refresh_skips_unchanged_firms(import_text):
    import_text(FILE)
    assert refresh_features(list(Firm.objects.values_list("pk", flat=True))) == 0
    import_text(FILE.replace("b,Beta,65110,2020,,4", "b,Beta,65110,2020,,5"))
    assert fetch_rows("SELECT count(*) FROM features.vectors") == [(5,)]


def test_training_set_omits_automatic_and_non_trading_codes(import_text):
    import_text(FILE)
    automatic = {Firm.objects.get(reference="c").pk: Code.objects.get(code="64191").pk}
    assign_codes(automatic, scheme=Scheme.get_current(), source=CodeSource.MODEL)
    assert read_current_training_set().firms.references == ["a", "b"]


def test_alembic_revisions_match_declared_table(db):
    with create_sqlalchemy_engine().connect() as connection:
        options = {
            "include_schemas": True,
            "version_table_schema": "features",
            "include_name": lambda name, kind, _: kind != "schema" or name == "features",
        }
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        )
