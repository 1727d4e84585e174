import polars as pl
import pytest

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.reader import open_table
from finbins_web.tables.schema import (
    BooleanType,
    CodeType,
    Column,
    FileSchema,
    NumberType,
    PeriodType,
    ReferenceType,
    TextType,
)

PADDED = frozenset({"01110", "01610", "12000", "16100", "65110"})
UNPADDED = "K 01 011 016 12 120 16 161 4399 43991 43999 64 641 6419 64191 64192 642 6420 64205"
SIC = CodeType(
    {code: f"Title of {code}" for code in (*PADDED, *UNPADDED.split())}, PADDED, "UK SIC"
)


@pytest.fixture(scope="session")
def create_schema():
    def create_schema(code_type=SIC, **options):
        columns = [
            Column("firm_id", ReferenceType(), ("id", "ruref"), required=True),
            Column("name", TextType()),
            Column("code", code_type, ("sic",)),
            Column("period", PeriodType()),
            Column("size", NumberType(), ("employees",)),
            Column("ceased", BooleanType()),
            Column("company_number", ReferenceType()),
        ]
        return FileSchema(columns, ("firm_id", "period"), has_features=True, **options)

    return create_schema


@pytest.fixture(scope="session")
def open_file(create_schema, tmp_path_factory):
    """Open text, bytes or a path as a file of firms."""
    path = tmp_path_factory.mktemp("tables") / "input"

    def open_file(content, schema=None, **options):
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
            content = path
        return open_table(
            content, schema or create_schema(), ReadOptions(**options), name="firms.csv"
        )

    return open_file


@pytest.fixture(scope="session")
def read_rows(open_file):
    def read_rows(*arguments, **options):
        with open_file(*arguments, **options) as table:
            return pl.concat(table.iter_batches())

    return read_rows


@pytest.fixture(scope="session")
def get_error(read_rows):
    def get_error(*arguments, **options):
        with pytest.raises(InvalidInputError) as raised:
            read_rows(*arguments, **options)
        return str(raised.value)

    return get_error


@pytest.fixture(scope="session")
def build_csv():
    """Return CSV text with a firm for each cell of `columns`."""

    def build_csv(separator=",", **columns):
        frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
        if "firm_id" not in columns:
            frame = frame.with_row_index("firm_id", 1)
        return frame.write_csv(separator=separator)

    return build_csv


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("finbins_web.tables.formats.delimited.BLOCK_SIZE", 64)
