"""Totals and flows, grouped by code or by sub-sector. Ceased firms count in neither."""

import datetime
from typing import Any

import polars as pl

from classifier.data import SIZE_FIGURE
from classifier.hierarchy import count_digits
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import fetch_rows
from finbins_web.register.models import Feature, Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.register.services.features import normalize_feature_name
from finbins_web.statistics.models import Sector, SectorRule

BY_SECTOR = "sector"
NO_GROUP = "none"

# By the digits of NACE and its national versions. This mapping is a judgement, because activity
# does not fully determine the sub-sector. No code identifies money market funds.
_DEFAULT_SECTORS = {
    "6411": Sector.CENTRAL_BANK,
    "6419": Sector.DEPOSIT_TAKERS,
    "642": Sector.CAPTIVES,
    "643": Sector.INVESTMENT_FUNDS,
    "6432": Sector.CAPTIVES,  # NACE 2.1's trust, estate and agency accounts.
    "649": Sector.INTERMEDIARIES,
    "651": Sector.INSURERS,
    "652": Sector.INSURERS,
    "653": Sector.PENSION_FUNDS,
    "66": Sector.AUXILIARIES,
}

# Each trading firm with its sector override and its `amount`, which `amount_query` selects.
_FIRM_AMOUNTS = """(
    SELECT firm.id, override.sector AS sector_override, figure.amount
    FROM register_firm AS firm
    LEFT JOIN statistics_sectoroverride AS override ON override.firm_id = firm.id
    LEFT JOIN LATERAL ({amount_query}) AS figure (amount) ON true
    WHERE NOT firm.ceased
)"""
_LATEST_AMOUNT_SQL = """
    SELECT amounts[array_position(figure_ids, %(figure)s)] FROM register_surveyreturn
    WHERE firm_id = firm.id AND superseded_at IS NULL AND %(figure)s = ANY (figure_ids)
      AND period BETWEEN %(first_period)s AND %(last_period)s
    ORDER BY period DESC LIMIT 1
"""
# The second column is the code that the firm would have if its open flag were accepted.
_TOTALS_SQL = f"""
    SELECT coding.code_id,
           coalesce((array_remove(suggestion.code_ids, coding.code_id))[1], coding.code_id),
           firm.sector_override, count(*), count(firm.amount), coalesce(sum(firm.amount), 0)
    FROM {_FIRM_AMOUNTS} AS firm
    LEFT JOIN register_coding AS coding
        ON coding.firm_id = firm.id AND coding.scheme_id = %(scheme)s
    LEFT JOIN (
        review_case AS flag JOIN scoring_suggestion AS suggestion USING (firm_id, scheme_id)
    ) ON flag.firm_id = firm.id AND flag.scheme_id = %(scheme)s
         AND flag.kind = 'flag' AND flag.closed_at IS NULL
    GROUP BY 1, 2, 3
"""
_IS_IN_PERIOD = "scheme_id = %(scheme)s AND created_at BETWEEN %(since)s AND %(until)s"
_FLOWS_SQL = f"""
    WITH net_change AS MATERIALIZED (
        SELECT firm_id, (array_agg(previous_id ORDER BY id))[1] AS start_code_id,
               (array_agg(code_id ORDER BY id DESC))[1] AS end_code_id
        FROM register_codechange
        WHERE {_IS_IN_PERIOD} AND (%(include_first_codes)s OR firm_id IN (
            SELECT firm_id FROM register_codechange
            WHERE {_IS_IN_PERIOD} AND previous_id IS NOT NULL
        ))
        GROUP BY firm_id
    )
    SELECT start_code_id, end_code_id, firm.sector_override, count(*), coalesce(sum(firm.amount), 0)
    FROM {_FIRM_AMOUNTS} AS firm JOIN net_change ON net_change.firm_id = firm.id
    WHERE start_code_id IS DISTINCT FROM end_code_id
      AND (%(include_first_codes)s OR start_code_id IS NOT NULL)
    GROUP BY 1, 2, 3
"""


def compute_totals(
    scheme: Scheme, by: str, figure: str = SIZE_FIGURE, year: int | None = None
) -> pl.DataFrame:
    """Return each group's firm count and total, and their changes if open flags were accepted.

    `by` is a key of `get_grouping_choices`. A total sums each firm's latest value of `figure`,
    within `year` if that is given.
    """
    grouping = _FirmGrouping(scheme, by)
    rows = []
    aggregates = _fetch_aggregates(_TOTALS_SQL, scheme, figure, year)
    for code_id, accepted_code_id, override, firm_count, value_count, total in aggregates:
        group = grouping.get_group(code_id, override)
        accepted_group = grouping.get_group(accepted_code_id, override)
        rows.append((group, firm_count, value_count, total, 0, 0.0))
        if accepted_group != group:
            rows.append((group, 0, 0, 0.0, -firm_count, -total))
            rows.append((accepted_group, 0, 0, 0.0, firm_count, total))
    schema = {
        "group": str,
        "firms": int,
        "firms_with_figure": int,
        "total": float,
        "firms_change_if_accepted": int,
        "total_change_if_accepted": float,
    }
    totals = pl.DataFrame(rows, schema, orient="row").group_by("group").sum().sort("group")
    return totals.select("group", grouping.map_titles("group").alias("title"), pl.exclude("group"))


def compute_flows(
    scheme: Scheme,
    by: str,
    since: datetime.datetime,
    until: datetime.datetime,
    figure: str = SIZE_FIGURE,
    year: int | None = None,
    include_first_codes: bool = True,
) -> pl.DataFrame:
    """Return the firm count and total of each flow between two groups, largest flow first.

    A flow runs from a firm's group at `since` to its group at `until`. Firms that had no code at
    `since` count only with `include_first_codes`. The other parameters are `compute_totals`'s.
    """
    grouping = _FirmGrouping(scheme, by)
    parameters = {"since": since, "until": until, "include_first_codes": include_first_codes}
    aggregates = _fetch_aggregates(_FLOWS_SQL, scheme, figure, year, **parameters)
    rows = [
        (grouping.get_group(start_id, override), grouping.get_group(end_id, override), count, total)
        for start_id, end_id, override, count, total in aggregates
    ]
    return (
        pl.DataFrame(rows, {"from": str, "to": str, "firms": int, "total": float}, orient="row")
        .filter(pl.col("from") != pl.col("to"))
        .group_by("from", "to")
        .sum()
        .sort("firms", "from", "to", descending=[True, False, False])
        .with_columns(from_title=grouping.map_titles("from"), to_title=grouping.map_titles("to"))
    )


def get_grouping_choices(scheme: Scheme) -> dict[str, str]:
    """Return the label of each value of `by`: "sector", or a digit count, with 0 for sections."""
    levels = sorted({count_digits(code) for code in get_scheme_index(scheme).ids})
    labels = {str(level): f"Codes of {level} digits" if level else "Sections" for level in levels}
    return {BY_SECTOR: "ESA sub-sectors"} | labels


def create_default_rules(scheme: Scheme) -> None:
    """Create the default rules if `scheme` has no rule yet and belongs to the NACE family."""
    if SectorRule.objects.filter(code__scheme=scheme).exists():
        return
    scheme_index = get_scheme_index(scheme)
    codes_by_digits = {code.replace(".", ""): code for code in scheme_index.ids}
    codes_by_digits |= {
        digits[:-1]: code
        for digits, code in codes_by_digits.items()
        if code in scheme_index.column_type.padded and len(digits) == 5
    }
    # In the NACE family, 64.11 is central banking.
    if "central" in scheme_index.titles.get(codes_by_digits.get("6411", ""), "").lower():
        rules = [
            SectorRule(code_id=scheme_index.ids[codes_by_digits[digits]], sector=sector)
            for digits, sector in _DEFAULT_SECTORS.items()
            if digits in codes_by_digits
        ]
        SectorRule.objects.bulk_create(rules, ignore_conflicts=True)


def get_sectors_by_code(scheme: Scheme) -> dict[str, str]:
    """Return each code's sub-sector, from its own rule or else its nearest ancestor's.

    A code such as 64, for which only descendants have rules, is ambiguous and is omitted.
    """
    create_default_rules(scheme)
    rules = dict(SectorRule.objects.filter(code__scheme=scheme).values_list("code__code", "sector"))
    tree = get_scheme_index(scheme).tree
    rule_ancestors = {ancestor for code in rules for ancestor in tree.get_path(code)}
    sectors = {}
    for code in tree.parents:
        if inherited := [rules[ancestor] for ancestor in tree.get_path(code) if ancestor in rules]:
            sectors[code] = inherited[-1]
        elif code not in rule_ancestors:
            sectors[code] = Sector.OUTSIDE.value
    return sectors


class _FirmGrouping:
    """Maps a firm's code and sector override to its group, for one value of `by`."""

    def __init__(self, scheme: Scheme, by: str) -> None:
        if by not in (choices := get_grouping_choices(scheme)):
            raise InvalidInputError(
                f'Firms cannot be grouped by "{by}". Choose from: {", ".join(choices)}.'
            )
        scheme_index = get_scheme_index(scheme)
        self._is_by_sector = by == BY_SECTOR
        if self._is_by_sector:
            groups = get_sectors_by_code(scheme)
            self._titles = {**dict(Sector.choices), NO_GROUP: "No code, or one too coarse to tell"}
        else:
            tree, level = scheme_index.tree, int(by)
            groups = {
                code: tree.truncate_code(code, level) if level else tree.get_path(code)[0]
                for code in scheme_index.ids
            }
            self._titles = {**scheme_index.titles, NO_GROUP: "No code"}
        self._groups_by_code_id = {scheme_index.ids[code]: group for code, group in groups.items()}

    def get_group(self, code_id: int | None, sector_override: str | None) -> str:
        """Return the group of a firm, or `NO_GROUP`."""
        if sector_override and self._is_by_sector:
            return sector_override
        return self._groups_by_code_id.get(code_id or 0, NO_GROUP)

    def map_titles(self, column: str) -> pl.Expr:
        """Return an expression for the titles of the groups in `column`."""
        return pl.col(column).replace_strict(self._titles, return_dtype=pl.String)


def _fetch_aggregates(
    query: str, scheme: Scheme, figure: str, year: int | None, **parameters: object
) -> list[tuple[Any, ...]]:
    """Run `query`, with each firm's latest value of `figure` in `year` as its amount."""
    parameters["scheme"] = scheme.pk
    key = normalize_feature_name(figure)
    if key == SIZE_FIGURE:
        if year:
            raise InvalidInputError("Only a firm's present size is totalled. Leave the year out.")
        return fetch_rows(query.format(amount_query="SELECT firm.size"), parameters)
    feature = Feature.objects.filter(kind=Feature.Kind.FIGURE, key=key).first()
    if not feature:
        raise InvalidInputError(f'The register has no figure "{figure}".')
    parameters |= {
        "figure": feature.pk,
        "first_period": datetime.date(year or datetime.MINYEAR, 1, 1),
        "last_period": datetime.date(year or datetime.MAXYEAR, 12, 31),
    }
    return fetch_rows(query.format(amount_query=_LATEST_AMOUNT_SQL), parameters)
