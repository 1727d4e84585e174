import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classifier.text import INSEE, Recipe
from classifier.text.preprocessing import normalize_text, split_phrases


def test_insee_recipe_reproduces_published_example():
    text = "3 D: La Deratisation - La Desinsectisation - La Desinfection"
    assert INSEE.split_words(text, "french") == ["deratis", "desinsectis", "desinfect"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café-BAR (24h), B&B", ["cafe", "bar", "24h", "b", "b"]),
        ("Cafe\u0301 l’Œuf\u00a0ＬＴＤ", ["cafe", "l", "oeuf", "ltd"]),
        ("plum\u00adbing\tand\nheating\x00", ["plumbing", "and", "heating"]),
        ("Ремонт ОБУВИ", ["ремонт", "обуви"]),
        ("किराना दुकान", ["किराना", "दुकान"]),
        ("中国银行", ["中", "国", "银", "行"]),
        ("은행 업무", ["은행", "업무"]),
    ],
)
def test_split_words_strips_case_accents_and_punctuation_in_any_script(text, expected):
    assert Recipe().split_words(text) == expected


def test_drop_single_letters_keeps_chinese_characters():
    assert INSEE.split_words("银行 x") == ["银", "行"]


@pytest.mark.parametrize("text", [None, np.nan, "NaN", " N/A ", "null", "Néant", "--"])
def test_split_words_returns_nothing_for_empty_marker(text):
    assert Recipe().split_words(text) == []


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters()))
def test_normalize_text_returns_utf8_without_control_characters(text):
    assert min(normalize_text(text).decode(), default=" ") >= " "


def test_split_phrases_splits_sentences_and_list_items():
    notes = [("1", "Banks; credit unions - post-office giro. Also e.g. Trusts"), ("2", "")]
    assert [(code, text.strip()) for code, text in split_phrases(notes)] == [
        ("1", "Banks"),
        ("1", "credit unions"),
        ("1", "post-office giro."),
        ("1", "Also e.g. Trusts"),
        ("2", ""),
    ]
