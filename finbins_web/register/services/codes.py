"""The only writer of firms' codes and their history."""

from collections.abc import Mapping
from typing import Any

from django.contrib.auth.models import AbstractBaseUser

from finbins_web.core.sql import execute_sql
from finbins_web.register.models import CodeSource, Scheme

_OVERWRITE = """
    code_id = excluded.code_id, previous_id = coding.code_id, source = excluded.source,
    model_version = excluded.model_version, disputed = excluded.disputed
"""

# The ON CONFLICT update of each code source, for a firm that already has a coding.
_UPDATE_RULES = {
    CodeSource.CODER: _OVERWRITE,
    CodeSource.MODEL: _OVERWRITE
    + "WHERE coding.source = 'model' AND coding.code_id IS DISTINCT FROM excluded.code_id",
    # A source's code counts only if it differs from the last one, and never replaces a coder's.
    CodeSource.SOURCE: """
        recorded_id = excluded.code_id,
        code_id = CASE coding.source WHEN 'coder' THEN coding.code_id ELSE excluded.code_id END,
        previous_id = CASE coding.source WHEN 'coder' THEN coding.previous_id
                                         ELSE coding.code_id END,
        source = CASE coding.source WHEN 'coder' THEN 'coder' ELSE 'source' END,
        disputed = coding.source = 'coder' AND coding.code_id IS DISTINCT FROM excluded.code_id,
        model_version = NULL
        WHERE coding.recorded_id IS DISTINCT FROM excluded.code_id
    """,
}

_ASSIGN_CODES = """
    WITH upserted AS (
        INSERT INTO register_coding AS coding
            (firm_id, scheme_id, code_id, source, recorded_id, model_version, disputed)
        SELECT firm_id, %(scheme)s, code_id, %(source)s,
               CASE %(source)s WHEN 'source' THEN code_id END, %(model_version)s, %(disputed)s
        FROM ({query}) AS proposed (firm_id, code_id)
        -- The sort completes the read first: a scan planned on an empty table would see it grow.
        ORDER BY firm_id
        {on_conflict}
        RETURNING firm_id, code_id, previous_id, source
    )
    INSERT INTO register_codechange (firm_id, scheme_id, code_id, previous_id, source,
                                     created_by_id, created_by_name, model_version, reason,
                                     created_at)
    SELECT firm_id, %(scheme)s, code_id, previous_id, source, %(user_id)s, %(username)s,
           %(model_version)s, %(reason)s, (SELECT clock_timestamp())
    FROM upserted WHERE source = %(source)s
"""


def assign_codes(
    codes: Mapping[int, int | None] | str,
    *,
    scheme: Scheme,
    source: CodeSource,
    user: AbstractBaseUser | None = None,
    model_version: int | None = None,
    reason: str = "",
    is_undo: bool = False,
    disputed: bool = False,
    all_new: bool = False,
) -> int:
    """Assign `codes` where the rule of `source` allows it, and return the number of changes.

    `codes` maps firm ids to code ids, or is a query that selects such pairs. The caller has locked
    the firms. `is_undo` bypasses the rule, to restore the code, `source` and `disputed` that
    preceded a coder's decision. `all_new` promises that no firm has a coding in `scheme` yet, which
    saves an index lookup for each.
    """
    parameters: dict[str, Any] = {
        "scheme": scheme.pk,
        "source": source.value,
        "user_id": user.pk if user else None,
        "username": user.get_username() if user else "",
        "model_version": model_version,
        "reason": reason,
        "disputed": disputed,
    }
    if isinstance(codes, str):
        query = codes
    elif codes:
        query = "SELECT * FROM unnest(%(firm_ids)s::bigint[], %(code_ids)s::int[])"
        parameters |= {"firm_ids": list(codes), "code_ids": list(codes.values())}
    else:
        return 0
    rule = _OVERWRITE if is_undo else _UPDATE_RULES[source]
    on_conflict = "" if all_new else f"ON CONFLICT (firm_id, scheme_id) DO UPDATE SET {rule}"
    return execute_sql(_ASSIGN_CODES.format(query=query, on_conflict=on_conflict), parameters)
