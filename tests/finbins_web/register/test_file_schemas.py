"""The mapping of common headers to roles."""

import pytest

from finbins_web.core.exceptions import FinBinsError
from finbins_web.register.file_schemas import RETURNS_SCHEMA, build_firm_schema
from finbins_web.register.models import Firm
from finbins_web.tables.reader import open_table
from finbins_web.tables.schema import CodeType

FIRM_SCHEMA = build_firm_schema(CodeType(None))


@pytest.fixture
def get_roles(tmp_path):
    def get_roles(header, schema=FIRM_SCHEMA):
        (path := tmp_path / "firms.csv").write_text(f"{header}\n1{',1' * header.count(',')}\n")
        with open_table(path, schema) as table:
            return " ".join(column.role for column in table.columns)

    return get_roles


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (
            "Ref No.,Company Name,Company No,Nature of Business,SIC Code,No. of Employees",
            "firm_id name company_number description code size",
        ),
        (
            "CompanyName,CompanyNumber,RegAddress.PostCode,DissolutionDate,SICCode.SicText_1",
            "name firm_id postcode ceased code",
        ),
        ("SIREN,Raison sociale,Code APE", "firm_id name code"),
        ("Business Name,Legal Name,Activity,SIC (2007)", "name figure description code"),
        ("id,name,company,sic,NACE code,SIC 2003", "firm_id name figure code figure figure"),
    ],
)
def test_firm_schema_maps_common_headers(get_roles, header, expected):
    assert get_roles(header) == expected


def test_returns_schema_maps_same_headers(get_roles):
    assert get_roles("Company Number,Company Name,SIC Code,q1", RETURNS_SCHEMA) == (
        "firm_id ignored ignored figure"
    )


def test_firm_schema_rejects_two_code_columns(get_roles):
    with pytest.raises(FinBinsError, match='could be code: "SIC Code", "NACE Code"'):
        get_roles("id,SIC Code,NACE Code")


def test_company_numbers_are_ids_only_if_register_uses_them(import_text):
    file = "Company Number,Company Name\n01234567,Acme\n"
    import_text(file)
    assert import_text(file)["counts"]["new_firms"] == 0
    assert Firm.objects.values_list("reference", "company_number").get() == ("01234567",) * 2
    Firm.objects.update(reference="1")
    with pytest.raises(FinBinsError, match="does not know its firms by their company numbers"):
        import_text(file)


def test_first_import_without_code_column_adds_note(import_text):
    assert "--column code=HEADER" in import_text("id,industry\n1,64191\n")["notes"][0]


def test_known_feature_is_not_remapped_by_header_pattern(import_text):
    import_text("id,description,activity\n1,A bank,High\n")
    import_text("id,activity\n1,Low\n")
    assert Firm.objects.values_list("description", "categories").get() == (
        "A bank",
        {"activity": "Low"},
    )
