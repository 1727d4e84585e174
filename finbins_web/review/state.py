"""A firm's state in review: the case that it requires, its status, and what a page shows of it.

`FIRM_REQUIRED_CASE` and `FIRM_STATUS` are subqueries that add columns to
`scoring.state.FIRM_STATE`, and take the query parameter `scheme`. Files and the API share them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from finbins_web.core.sql import fetch_rows
from finbins_web.register.models import Scheme
from finbins_web.scoring.state import FIRM_STATE


def _add_required_case_kind(firms: str) -> str:
    """Extend the subquery `firms` with `required_case_kind`.

    That is a `Case.Kind`, null if no case is required, or 'unscored' if it is not yet known.
    """
    return f"""(
        SELECT firm.*, CASE
            WHEN firm.ceased THEN NULL
            WHEN firm.is_disputed THEN 'conflict'
            WHEN NOT firm.is_scored THEN 'unscored'
            -- A decision stands until new data at least halves the probability that it is correct.
            WHEN firm.code_source = 'coder' THEN CASE
                WHEN firm.revision <= coalesce(decision.firm_revision, 1) THEN NULL
                WHEN firm.code_id IS NULL THEN CASE WHEN firm.is_auto_codable THEN 'uncoded' END
                WHEN firm.is_flagged AND firm.suspicion
                     > (1 + coalesce(decision.error_probability_at_decision, 0)) / 2
                    THEN 'flag'
            END
            WHEN firm.code_id IS NULL THEN 'uncoded'
            WHEN firm.given_code_id IS NULL THEN NULL
            WHEN firm.is_flagged THEN 'flag'
            WHEN NOT firm.given_code_is_leaf AND firm.best_code_is_leaf THEN 'completion'
            WHEN firm.is_anomaly THEN 'anomaly'
        END AS required_case_kind
        FROM {firms} AS firm
        LEFT JOIN LATERAL (
            SELECT firm_revision, error_probability_at_decision FROM review_decision
            WHERE firm.code_source = 'coder' AND firm_id = firm.id AND scheme_id = %(scheme)s
              AND undone_at IS NULL
            ORDER BY id DESC LIMIT 1
        ) AS decision ON true
    )"""


def _add_status(firms: str) -> str:
    """Extend the subquery `firms`, which has the column `case_kind`, with `status`."""
    return f"""(
        SELECT firm.*, CASE
            WHEN firm.case_kind IN ('flag', 'conflict') THEN 'flagged'
            WHEN firm.case_kind = 'uncoded' THEN 'needs_coding'
            WHEN firm.code_source = 'coder'
                THEN CASE WHEN firm.code_id IS NULL THEN 'uncodable' ELSE 'decided' END
            WHEN NOT firm.is_scored THEN 'pending'
            WHEN firm.code_id IS NULL THEN 'needs_coding'
            WHEN firm.code_source = 'model' THEN 'auto_coded'
            ELSE 'unchallenged'
        END AS status
        FROM {firms} AS firm
    )"""


# Adds `required_case_kind`.
FIRM_REQUIRED_CASE = _add_required_case_kind(FIRM_STATE)


# Adds `case_kind`, the kind of the firm's open case, and `status`.
FIRM_STATUS = _add_status(f"""(
    SELECT firm.*, open_case.kind AS case_kind FROM {FIRM_STATE} AS firm
    LEFT JOIN review_case AS open_case
        ON open_case.firm_id = firm.id AND open_case.scheme_id = %(scheme)s
           AND open_case.closed_at IS NULL
)""")


# The columns that the rules read, for a scored firm with no history. They test code ids for null.
_NEW_FIRM_STATE = """(
    SELECT NULL::bigint AS id, 1 AS revision, %(ceased)s AS ceased, false AS is_disputed,
           %(code_source)s::text AS code_source,
           CASE WHEN %(code_source)s::text IS NOT NULL THEN 1 END AS code_id,
           CASE WHEN %(has_given_code)s THEN 1 END AS given_code_id,
           %(given_code_is_leaf)s AS given_code_is_leaf, %(best_code_is_leaf)s AS best_code_is_leaf,
           true AS is_scored, %(is_flagged)s AS is_flagged, %(is_anomaly)s AS is_anomaly,
           NULL::boolean AS is_auto_codable, NULL::float8 AS suspicion
)"""

_NEW_FIRM_STATUS = _add_status(f"""(
    SELECT firm.*, firm.required_case_kind AS case_kind
    FROM {_add_required_case_kind(_NEW_FIRM_STATE)} AS firm
)""")


class NewFirmState(NamedTuple):
    """The inputs to the rules for a scored firm that is not stored, named as in `FIRM_STATE`."""

    code_source: str | None
    """Either "source", "model" for an automatic code, or None for no code."""
    ceased: bool = False
    has_given_code: bool = False
    """Whether a source gave a trading code. The remaining fields matter only then."""
    given_code_is_leaf: bool = False
    best_code_is_leaf: bool = False
    is_flagged: bool = False
    is_anomaly: bool = False


@cache
def get_new_firm_status(state: NewFirmState) -> tuple[str, str | None]:
    """Return the status and the case kind that a firm would get if it were stored.

    There are few distinct values of `state`, and each costs one query per process.
    """
    query = f"SELECT firm.status, firm.case_kind FROM {_NEW_FIRM_STATUS} AS firm"
    [(status, case_kind)] = fetch_rows(query, state._asdict() | {"scheme": None})
    return status, case_kind


_FIRM_STATES_SQL = f"""
    SELECT firm.id, firm.revision, firm.code_id, firm.code_source, firm.recorded_code_id,
           coalesce(firm.is_disputed, false), firm.coding_version_id,
           (SELECT max(id) FROM register_codechange WHERE firm_id = firm.id),
           firm.version_id, firm.scored_revision,
           coalesce(firm.suggested_code_ids, '{{}}'), coalesce(firm.probabilities, '{{}}'),
           CASE WHEN firm.evaluated_code_id = firm.code_id THEN firm.suspicion END,
           CASE WHEN firm.evaluated_code_id = firm.code_id THEN firm.raw_suspicion END
    FROM {FIRM_STATE} AS firm WHERE firm.id = ANY(%(firm_ids)s::bigint[])
"""

# One message for each hyphen-separated part of a version token.
_CHANGE_MESSAGES = ("The firm's code changed", "The firm's data changed", "The firm was rescored")


@dataclass(frozen=True)
class FirmState:
    """The columns of `FIRM_STATE` that a coder sees, and the id of the firm's last code change.

    `suspicion` and `raw_suspicion` are None unless they were computed for the code in force.
    """

    firm_id: int
    revision: int
    code_id: int | None
    code_source: str | None
    recorded_code_id: int | None
    is_disputed: bool
    coding_version_id: int | None
    last_change_id: int | None
    version_id: int | None
    scored_revision: int | None
    suggested_code_ids: list[int]
    probabilities: list[float]
    suspicion: float | None
    raw_suspicion: float | None

    @property
    def version_token(self) -> str:
        """The optimistic lock that a page embeds and sends back with its decision."""
        return (
            f"{self.last_change_id or 0}.{self.recorded_code_id or 0}-{self.revision}"
            f"-{self.version_id or 0}.{self.scored_revision or 0}"
        )

    @property
    def alternative_code_id(self) -> int | None:
        """The best suggestion other than the code in force."""
        return next((pk for pk in self.suggested_code_ids if pk != self.code_id), None)

    def describe_change_since(self, version_token: str) -> str | None:
        """Return what has changed since the firm had `version_token`, or None if nothing has."""
        old_parts = [*version_token.split("-"), "", ""]
        parts = zip(_CHANGE_MESSAGES, self.version_token.split("-"), old_parts, strict=False)
        return next((message for message, new, old in parts if new != old), None)

    def get_error_probability(self, code_id: int | None) -> float:
        """Return the probability that `code_id` is wrong, as a coder would read it off the page."""
        if code_id == self.code_id and self.suspicion is not None:
            return self.suspicion
        if code_id in self.suggested_code_ids:
            return 1 - self.probabilities[self.suggested_code_ids.index(code_id)]
        return 1 - min(self.probabilities, default=1)


def get_firm_states(scheme: Scheme, firm_ids: Sequence[int]) -> dict[int, FirmState]:
    """Return the state in `scheme` of each of `firm_ids`, by firm id."""
    rows = fetch_rows(_FIRM_STATES_SQL, {"scheme": scheme.pk, "firm_ids": list(firm_ids)})
    return {row[0]: FirmState(*row) for row in rows}
