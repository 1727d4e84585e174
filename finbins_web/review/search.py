"""Text search for the review pages: codes with an index in memory, firms with one in PostgreSQL.

A code is found by its number, title, index phrases or notes, with tolerance for typos. A firm is
found by its reference, or by prefixes of the words of its name.
"""

import datetime
import math
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache

from django.db.models import BooleanField
from django.db.models.expressions import RawSQL
from rapidfuzz import process
from rapidfuzz.distance import OSA

from classifier.data import FirmBatch
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.register.models import Code, Scheme
from finbins_web.register.schemes import build_code_tree, get_scheme_index
from finbins_web.register.schemes.builder import normalize_code
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.storage import load_model

_MAX_QUERY_WORDS = 12
_MAX_CODE_MATCHES = 20
_PREDICTION_RANK = 3
_MIN_PREDICTION_PROBABILITY = 0.3


@dataclass(frozen=True)
class CodeMatch:
    """`phrase` is the text that matched, if that was not the title."""

    code: Code
    phrase: str = ""


def search_codes(scheme: Scheme, text: str, version: ModelVersion | None = None) -> list[CodeMatch]:
    """Return the codes that match `text`, best first.

    If `version` is given, its prediction for `text` follows the best matches, because a model
    knows trade terms that are in no title.
    """
    index, text = _get_code_index(scheme), text.strip()
    number_matches = [
        code for code in (index.find_exact(text), *index.find_by_prefix(text)) if code
    ]
    ranking = [(code, "") for code in dict.fromkeys(number_matches)]
    # A single match may be accidental: the word "a" is also a section's letter.
    if len(number_matches) <= 1:
        ranking += index.find_by_words(text).items()
    is_description = not number_matches and _tokenize_text(text)
    if version and is_description and (predicted_code := _predict_code(version, text)):
        ranking.insert(_PREDICTION_RANK, (predicted_code, "The model's guess for these words"))
    phrases: dict[str, str] = {}
    for code, phrase in ranking[:_MAX_CODE_MATCHES]:
        phrases.setdefault(code, phrase)
    codes = {code.code: code for code in scheme.codes.filter(code__in=phrases)}
    return [CodeMatch(codes[code], phrase) for code, phrase in phrases.items()]


def parse_code(scheme: Scheme, text: str) -> Code:
    """Return the code `text`, with or without its punctuation, or raise `InvalidInputError`."""
    text = text.strip()
    # A button sends an exact code, and must not wait for the index to be built.
    is_exact = text in get_scheme_index(scheme).ids
    code = text if is_exact else _get_code_index(scheme).find_exact(text)
    if not code:
        raise InvalidInputError(
            f'"{text}" is not a code of {scheme}.' if text else "Choose a code."
        )
    return scheme.codes.get(code=code)


def get_subtree_ids(root: Code) -> list[int]:
    """Return the ids of `root` and of all its descendants."""
    scheme_index = get_scheme_index(root.scheme)
    tree = scheme_index.tree
    return [pk for code, pk in scheme_index.ids.items() if root.code in tree.get_path(code)]


class _CodeSearchIndex:
    """An inverted index. Its documents are (code, text) pairs: the titles, then the phrases."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme_index = scheme_index = get_scheme_index(scheme)
        active_codes = sorted(scheme_index.ids.keys() - scheme_index.retired)
        self.codes_by_normalized = {normalize_code(code): code for code in active_codes}
        self.documents = [(code, scheme_index.titles[code]) for code in active_codes]
        self.title_count = len(self.documents)
        self.documents += build_code_tree(scheme).phrases
        self.word_counts = []
        self.postings: dict[str, list[int]] = defaultdict(list)
        for document_id, (_, text) in enumerate(self.documents):
            words = set(_tokenize_text(text))
            self.word_counts.append(len(words))
            for word in words:
                self.postings[word].append(document_id)
        self.vocabulary = sorted(self.postings)

    def find_exact(self, text: str) -> str | None:
        """Return the code `text`, ignoring punctuation and a padding zero."""
        if text in self.scheme_index.ids:
            return text
        normalized = normalize_code(text)
        variants = map(
            self.codes_by_normalized.get, (normalized + "0", normalized.removesuffix("0"))
        )
        padded_codes = self.scheme_index.column_type.padded
        padded_code = next((code for code in variants if code in padded_codes), None)
        return self.codes_by_normalized.get(normalized) or padded_code

    def find_by_prefix(self, text: str) -> list[str]:
        """Return the codes that start with `text`, which must contain a digit."""
        prefix = normalize_code(text)
        if not re.search(r"\d", prefix):
            return []
        return [code for key, code in self.codes_by_normalized.items() if key.startswith(prefix)]

    def find_by_words(self, text: str) -> dict[str, str]:
        """Map codes, best first, to the phrase that matched `text`, or to "" for the title."""
        scores: Counter[int] = Counter()
        for query_word in list(dict.fromkeys(_tokenize_text(text)))[:_MAX_QUERY_WORDS]:
            # In ascending order, so that each document keeps its most similar word.
            expansions = sorted(self._expand_word(query_word).items(), key=lambda pair: pair[1])
            similarities = {
                document_id: similarity
                for word, similarity in expansions
                for document_id in self.postings[word]
            }
            idf = math.log(2 + len(self.documents) / (1 + len(similarities)))
            scores.update({key: idf * similarity for key, similarity in similarities.items()})
        phrases: dict[str, str] = {}
        seen_titles = set()
        for document_id in sorted(scores, key=lambda key: -scores[key] * self._get_boost(key)):
            code, phrase = self.documents[document_id]
            title = self.scheme_index.titles[code].casefold()
            # A code with a single child usually has that child's title.
            if code in self.scheme_index.leaves or title not in seen_titles:
                phrases.setdefault(code, "" if document_id < self.title_count else phrase)
                seen_titles.add(title)
        return phrases

    def _expand_word(self, query_word: str) -> dict[str, float]:
        """Map the completions and corrections of `query_word` to a similarity from 0 to 1."""
        max_edits = 0 if len(query_word) < 4 else 1 if len(query_word) < 7 else 2
        neighbors = process.extract(
            query_word, self.vocabulary, scorer=OSA.distance, score_cutoff=max_edits, limit=20
        )
        start = bisect_left(self.vocabulary, query_word)
        end = bisect_left(self.vocabulary, query_word + "\U0010ffff")
        completions = self.vocabulary[start:end] if len(query_word) > 1 else []
        # A word with completions is not a typo, but it may be an inflection of a neighbor.
        corrections = {
            word: (0.4 if completions else 0.9) - 0.1 * distance
            for word, distance, _ in neighbors
            if not completions or word[:3] == query_word[:3]
        }
        return corrections | {
            word: 0.75 + 0.25 * len(query_word) / len(word) for word in completions
        }

    def _get_boost(self, document_id: int) -> float:
        """Prefer titles to phrases, leaves to inner codes, and short texts to long ones."""
        is_title = document_id < self.title_count
        is_leaf = self.documents[document_id][0] in self.scheme_index.leaves
        return 1 + 0.1 * is_title + 0.15 * is_leaf + 0.3 / (1 + self.word_counts[document_id])


def _tokenize_text(text: str) -> list[str]:
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return re.findall(r"[^\W_]+", unaccented.casefold())


def _get_code_index(scheme: Scheme) -> _CodeSearchIndex:
    return _build_code_index(scheme, scheme.revision, scheme.created_at)


@lru_cache(maxsize=2)
def _build_code_index(
    scheme: Scheme, revision: int, created_at: datetime.datetime
) -> _CodeSearchIndex:
    """`revision` and `created_at` are only part of the cache key."""
    return _CodeSearchIndex(scheme)


def _predict_code(version: ModelVersion, text: str) -> str | None:
    batch = FirmBatch.from_columns([""], descriptions=[text])
    predictions = load_model(version).predict_with_diagnostics(batch, [None], include_levels=False)
    is_probable = predictions.probabilities[0, 0] >= _MIN_PREDICTION_PROBABILITY
    return str(predictions.codes[0, 0]) if is_probable else None


# Up to this many new firms are faster to scan than to index.
MAX_UNINDEXED_FIRMS = 200
UNINDEXED_FIRMS_SQL = """
    SELECT id FROM register_firm WHERE NOT EXISTS (SELECT FROM review_firmname WHERE firm_id = id)
"""
_MAX_INDEXED_ID = "(SELECT coalesce(max(firm_id), 0) FROM review_firmname)"

# PostgreSQL cannot estimate the selectivity of a prefix, and a bad plan costs seconds. So a sample
# of about 3,000 names decides between a scan and an index.
_SELECTIVITY_SQL = f"""
    SELECT coalesce(avg((words @@ review_name_query(%(text)s))::int), 0),
           bool_or(pairs @> review_name_pairs(review_name_words(%(text)s)))
    FROM review_firmname
    TABLESAMPLE SYSTEM (least(100, 3e5 / (1 + {_MAX_INDEXED_ID}))) REPEATABLE (0)
"""
# The selectivities above which a scan is faster: in order of id, and in any other order.
_MIN_ID_SCAN_SELECTIVITY = 0.003
_MIN_ROW_TEST_SELECTIVITY = 0.02

_ROW_TEST_CONDITION = """
    (coalesce((SELECT words FROM review_firmname AS indexed WHERE indexed.firm_id = {id_column}),
              (SELECT review_name_words(name) FROM register_firm AS unindexed
               WHERE unindexed.id = {id_column}))
         @@ review_name_query(%s)
     OR {id_column} = (SELECT id FROM register_firm WHERE reference = %s))
"""
# The upper bound on `id` tells the planner that the unindexed firms are few.
_ID_LIST_CONDITION = f"""
    {{id_column}} = ANY(ARRAY(
        (SELECT firm_id FROM review_firmname WHERE (words @@ review_name_query(%s)) {{suffix}})
        UNION ALL
        SELECT id FROM register_firm
        WHERE id > {_MAX_INDEXED_ID} AND id <= (SELECT max(id) FROM register_firm)
          AND review_name_words(name) @@ review_name_query(%s)
        UNION ALL
        SELECT id FROM register_firm WHERE reference = %s
    ))
"""
# IS TRUE stops the planner from using the index on `words`.
_ID_SCAN_SUFFIX = "IS TRUE AND firm_id > {after_id:d} ORDER BY firm_id LIMIT {limit:d}"
_PAIR_INDEX_SUFFIX = "IS TRUE AND pairs @> review_name_pairs(review_name_words(%s))"


def build_firm_search_condition(
    text: str, id_column: str, *, after_id: int = 0, limit: int | None = None
) -> RawSQL:
    """Return the SQL condition that the firm whose id is in `id_column` matches `text`.

    With `limit`, it is guaranteed to hold only for the first `limit` matches above `after_id`.
    """
    [(selectivity, is_common_pair)] = fetch_rows(_SELECTIVITY_SQL, {"text": text})
    if selectivity > _MIN_ROW_TEST_SELECTIVITY and not limit:
        condition = _ROW_TEST_CONDITION.format(id_column=id_column)
    else:
        if selectivity > _MIN_ID_SCAN_SELECTIVITY and limit:
            suffix = _ID_SCAN_SUFFIX.format(after_id=after_id, limit=limit)
        else:
            suffix = "" if is_common_pair else _PAIR_INDEX_SUFFIX
        condition = _ID_LIST_CONDITION.format(id_column=id_column, suffix=suffix)
    return RawSQL(condition, [text.strip()] * condition.count("%s"), BooleanField())


def needs_name_indexing() -> bool:
    """Return whether many firms are above the highest indexed id, or any below it is unindexed."""
    # A long import commits ids below those of firms that the API stored meanwhile.
    [(new_count, missed_count)] = fetch_rows(f"""
        SELECT count(*) FILTER (WHERE id > {_MAX_INDEXED_ID}),
               count(*) FILTER (WHERE id <= {_MAX_INDEXED_ID})
                   - (SELECT count(*) FROM review_firmname)
        FROM register_firm
    """)
    return new_count > MAX_UNINDEXED_FIRMS or missed_count > 0


def index_names(*, first_id: int, last_id: int) -> int:
    """Index the new firms from `first_id` to `last_id` inclusive, and return their number.

    A trigger updates the index when an indexed firm is renamed.
    """
    return execute_sql(
        """
        WITH tokenized AS (
            SELECT id, review_name_words(name) AS words FROM register_firm
            WHERE id BETWEEN %(first_id)s AND %(last_id)s ORDER BY id FOR SHARE
        )
        INSERT INTO review_firmname (firm_id, words, pairs)
        SELECT id, words, review_name_pairs(words) FROM tokenized
        ON CONFLICT DO NOTHING
        """,
        {"first_id": first_id, "last_id": last_id},
    )
