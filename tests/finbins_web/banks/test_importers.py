import pytest

from classifier.banks.config import VARIABLES
from finbins_web.banks.models import Bank, Filing
from finbins_web.banks.selectors.placements import fetch_ratios
from finbins_web.core.exceptions import FinBinsError
from finbins_web.features import bank_variables


def get_ratios(year_count=1):
    """Return the only bank's variables over the `year_count` years up to 2018."""
    [row] = fetch_ratios(
        bank_variables.build_period_variables_sql(), {"last": 2018, "span": year_count}
    ).to_dicts()
    return dict(zip(VARIABLES, row["variables"], strict=True))


def test_variables_are_ratios_of_means_and_null_for_missing_amounts(import_banks):
    import_banks(
        "bank_id,year,total_assets,net_loans,securities,net_interest_income,fee_income\n"
        "007,2016,1,1,1,1,1\n007,2017,100,90,5,1,1\n007,2018,300,30,,5,1\n"
    )
    ratios = get_ratios(year_count=2)
    assert (ratios["net_loans"], ratios["fee_income"]) == (120 / 400, 2 / 8)
    assert ratios["securities"] is None and ratios["trading_income"] is None
    assert Bank.objects.get().reference == "007"


def test_income_ratios_are_null_for_negative_income(import_banks):
    import_banks(
        "bank_id,year,total_assets,net_loans,net_interest_income,fee_income\nA,2018,10,5,-3,1\n"
    )
    assert (get_ratios()["net_loans"], get_ratios()["fee_income"]) == (0.5, None)


def test_import_maps_headers_by_column_option(import_banks):
    import_banks(
        "Nr;Jahr;Bilanzsumme;Loans\nA;31.12.2018;1.000,5;500,25\n",
        *("--column", "bank_id=Nr,year=Jahr,total_assets=Bilanzsumme"),
    )
    assert get_ratios()["net_loans"] == 0.5


def test_import_recognizes_statement_headers_and_uses_name_as_id(import_banks):
    import_banks(
        "Bank name,Financial year,Total assets (EUR m),Loans and advances to banks (€m),"
        "Loans and advances to customers (EUR m),Fee and commission income,"
        "Net fee and commission income,Net interest income\nAlder Bank,2018,10,1,5,9,1,3\n"
    )
    expected = {"interbank_assets": 0.1, "net_loans": 0.5, "fee_income": 0.25}
    assert expected.items() <= get_ratios().items()
    assert Bank.objects.get().reference == "Alder Bank"


def test_import_updates_only_the_values_in_the_file(import_banks):
    text = "bank_id,year,name,country,parent_id,total_assets,equity\nA,2018,New name,fr,B,10,1\n"
    import_banks(text)
    import_banks(text)
    assert Bank.objects.get().revision == 1
    import_banks("bank_id,year,name,total_assets\nA,2018,,20\n")
    import_banks("bank_id,year,name,parent_id,total_assets\nA,2017,Old name,A,5\n")
    assert Bank.objects.values_list("name", "country").get() == ("New name", "FR")
    stored = Filing.objects.order_by("year").values_list("total_assets", "equity", "parent_id")
    assert list(stored) == [(5, None, ""), (20, 1, "B")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,year,Assets (EUR bn),Loans EURm\nA,2018,1,500\n", "in billions and .* in millions"),
        ("id,year,Total assets,Equity (%)\nA,2018,100,8\n", "in percent. Give amounts"),
        ("bank_id,year,size\nA,2018,1\n", "no column for total_assets"),
        ("bank_id,year,total_assets\nA,2018,1\nB,2018,1O\n", "line 3, column total_assets"),
        ("bank_id,year,total_assets\nA,2018Q2,1\nA,2018Q4,2\n", 'Lines 2 and 3 .* "A" in 2018'),
    ],
)
def test_import_rejects_invalid_file_and_stores_nothing(import_banks, text, message):
    with pytest.raises(FinBinsError, match=message):
        import_banks(text)
    assert not Bank.objects.exists()
