"""The one SQL definition of a firm's state: its data, its code and its latest suggestion.

`FIRM_STATE` is a parenthesized subquery with one row per firm, for the scheme in the query
parameter `scheme`: `SELECT firm.id FROM {FIRM_STATE} AS firm WHERE NOT firm.is_scored`. PostgreSQL
flattens it into the enclosing query and removes the joins whose columns are not read. To lock
firms, join `register_firm` and lock that, because the nullable side of a join cannot be locked.

`finbins_web.review.state` derives a firm's case and status from it.
"""

FIRM_STATE = """(
    SELECT firm.id, firm.reference, firm.name, firm.description, firm.size, firm.ceased,
           firm.revision, firm.changed_at,

           -- The code in force. All are null for a firm that never had a code.
           coding.code_id,
           coding.source AS code_source,
           coding.recorded_id AS recorded_code_id,
           coding.disputed AS is_disputed,
           coding.model_version AS coding_version_id,

           -- The code in force, if a model may evaluate it: a trading code that no model assigned.
           given_code.id AS given_code_id,
           given_code.is_leaf AS given_code_is_leaf,

           -- The latest suggestion. All are null for a firm that was never scored.
           suggestion.version_id,
           suggestion.firm_revision AS scored_revision,
           suggestion.scored_at,
           suggestion.evaluated_code_id,
           suggestion.code_ids AS suggested_code_ids,
           suggestion.code_ids[1] AS best_code_id,
           (SELECT is_leaf FROM register_code WHERE id = suggestion.code_ids[1])
               AS best_code_is_leaf,
           suggestion.probabilities,
           suggestion.confidence,
           suggestion.is_auto_codable,
           suggestion.suspicion,
           suggestion.raw_suspicion,
           suggestion.flagged AS is_flagged,
           suggestion.anomaly AS is_anomaly,
           suggestion.distance,

           -- Whether that suggestion was computed from the current data and the current code.
           coalesce(suggestion.firm_revision = firm.revision
                    AND suggestion.evaluated_code_id IS NOT DISTINCT FROM given_code.id,
                    false) AS is_scored
    FROM register_firm AS firm
    LEFT JOIN register_coding AS coding
        ON coding.firm_id = firm.id AND coding.scheme_id = %(scheme)s
    LEFT JOIN register_code AS given_code
        ON given_code.id = coding.code_id AND coding.source <> 'model'
           AND NOT given_code.non_trading
    LEFT JOIN scoring_suggestion AS suggestion
        ON suggestion.firm_id = firm.id AND suggestion.scheme_id = %(scheme)s
)"""
