"""Text normalization, the word filters and their word lists, and stemming."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import Stemmer

from classifier.serialization import StoredKeys

# The word lists are normalized: in lower case and without accents.
_STOP_WORD_LISTS = {
    "english": (
        "about all also an and any are as at be been being both but by can do does each etc for "
        "from had has have he her his if in into is its more my no nor not of on or other our out "
        "over she so some such than that the their them there these they this those through to "
        "under up was we well were what when where which while who will with within you your"
    ),
    "french": (
        "ainsi au aux avec ce ces cet cette chez comme dans de des dont du elle elles en entre est "
        "et etc etre il ils je la le les leur leurs mais mes mon ne ni nos notre nous on ont ou "
        "par pas plus pour qu que qui sa sans se ses son sont sous sur tous tout toute toutes un "
        "une vos votre vous"
    ),
    "german": (
        "als am an auch auf aus bei das dem den der des die durch ein eine einer fur im in ist mit "
        "nach oder sind sowie uber um und vom von wir zu zum zur"
    ),
    "spanish": "al como con de del el en es la las lo los para por que se su sus un una",
    "italian": "al che con da dei del della delle di ed gli il in la le lo per su un una",
    "dutch": "aan als bij dat de die een en het in is met of om op te van voor zijn",
    "portuguese": "ao as com da das de do dos em na no os ou para por que um uma",
}
_STOP_WORDS = {language: frozenset(words.split()) for language, words in _STOP_WORD_LISTS.items()}
# Placeholders for a missing text, after punctuation is replaced by spaces.
_EMPTY_MARKERS = frozenset(
    {"nan", "na", "n a", "null", "none", "nil", "tbc", "tbd", "unknown", "not known"}
    | {"not applicable", "not available", "none supplied", "no description"}
    | {"neant", "inconnu", "sans objet", "non renseigne"}
)
# These remain features, since an LLP is often a law firm, but alone they are uninformative.
_LEGAL_FORM_LIST = (
    "ab ag bv cic cie co company corp corporation eurl gmbh inc incorporated limited llc llp lp "
    "ltd nv plc sa sarl sas sasu sl snc societe srl ste"
)
_LEGAL_FORMS = frozenset(_LEGAL_FORM_LIST.split())
_KEYBOARD_ROWS = "qwertyuiop asdfghjkl zxcvbnm azertyuiop qsdfghjklm wxcvbn qwertzuiop abcdefgh"
_REPETITION = re.compile(r"(..?)\1+.?")

_ASCII_TRANSLATION = bytes(
    byte if byte > 127 else ord(chr(byte).lower() if chr(byte).isalnum() else " ")
    for byte in range(256)
)
_LIGATURES = {"œ": "oe", "æ": "ae", "ø": "o", "ł": "l", "đ": "d", "ı": "i"}
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA")
_ITEM_SEPARATOR = re.compile(r"[;\n•]|\s[-*]\s|(?<=\w{3}\.)\s(?=[A-Z])")
_ENCODED_EMPTY_MARKERS = frozenset(marker.encode() for marker in _EMPTY_MARKERS)


@dataclass(frozen=True)
class Recipe:
    """The optional preprocessing steps, which follow `normalize_text`.

    >>> INSEE.split_words("3 D: La Deratisation - La Desinsectisation", "french")
    ['deratis', 'desinsectis']
    """

    drop_numbers: bool = False
    drop_single_letters: bool = False
    drop_stop_words: bool = False
    stem: bool = False

    def split_words(self, text: object, language: str = "english") -> list[str]:
        """Return the normalized words of `text`, after this recipe's steps."""
        words = normalize_text(text).decode().split()
        if self.drop_numbers:
            words = [word for word in words if not word.isdigit()]
        if self.drop_single_letters:
            words = [word for word in words if not _is_single_letter(word)]
        if self.drop_stop_words:
            stop_words = _STOP_WORDS.get(language, ())
            words = [word for word in words if word not in stop_words]
        return stem_words(words, language) if self.stem else words

    def build_preprocessor(self, language: str) -> Callable[[object], bytes]:
        """Return a function from a text to its space-separated words in UTF-8."""
        if self.drop_numbers or self.drop_single_letters or self.drop_stop_words or self.stem:
            return lambda text: " ".join(self.split_words(text, language)).encode()
        return normalize_text


RECIPE_KEYS = StoredKeys(
    Recipe,
    drop_numbers="drop_numbers",
    drop_single_letters="drop_single_letters",
    drop_stop_words="drop_stop_words",
    stem="stem",
)
INSEE = Recipe(drop_numbers=True, drop_single_letters=True, drop_stop_words=True, stem=True)


def normalize_text(text: object) -> bytes:
    """Return `text` as lower-case UTF-8, without accents and with spaces for punctuation.

    None, NaN and the other `_EMPTY_MARKERS` give an empty result.
    """
    string = str(text)
    if not string.isascii():
        casefolded = unicodedata.normalize("NFKC", string).casefold()
        string = "".join(map(_normalize_character, casefolded))
    normalized = string.encode().translate(_ASCII_TRANSLATION)
    return b"" if normalized.strip() in _ENCODED_EMPTY_MARKERS else normalized


def split_phrases(phrases: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Split each (code, text) into sentences and list items, which resemble firms' texts."""
    result = []
    for code, text in phrases:
        items = [item for item in _ITEM_SEPARATOR.split(str(text)) if item.strip()]
        result += [(code, item) for item in items or [""]]
    return list(dict.fromkeys(result))


def is_informative(word: str, language: str) -> bool:
    """Return whether the normalized `word` could describe an activity."""
    return not (
        word.isdigit()
        or _is_single_letter(word)
        or word in _LEGAL_FORMS
        or word in _EMPTY_MARKERS
        or word in _STOP_WORDS.get(language, ())
    )


def is_noise(word: str) -> bool:
    """Return whether `word` is a repeated syllable ("haha") or a keyboard run ("asdfgh")."""
    if len(word) < 3 or not word.isascii():
        return False
    is_run = word in _KEYBOARD_ROWS or word[::-1] in _KEYBOARD_ROWS
    is_repetition = bool(_REPETITION.fullmatch(word)) and word[2:] == word[:-2]
    return is_repetition or (is_run and (len(word) > 3 or word in {"asd", "qwe", "aze", "abc"}))


def _is_single_letter(word: str) -> bool:
    """Return whether `word` is one letter of an alphabet. A Chinese character is a whole word."""
    return len(word) == 1 and word.islower()


def stem_words(words: list[str], language: str) -> list[str]:
    """Return the Snowball stem of each of `words`."""
    # A stemmer is not thread-safe, and is cheap to create with its cache disabled.
    return list(Stemmer.Stemmer(language, 0).stemWords(words))


def check_language(language: str) -> None:
    """Raise `ValueError` unless Snowball has a stemmer for `language`."""
    if language not in Stemmer.algorithms():
        languages = ", ".join(Stemmer.algorithms())
        raise ValueError(f"{language!r} is not a known language. Choose one of: {languages}.")


@cache
def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # Soft hyphens and joiners occur inside words.
        return ""
    if category[0] not in "LMN":
        return " "
    if unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
        return f" {character} "
    # Strip only Latin, Greek and Cyrillic accents: other scripts' combining marks are vowels.
    code_points = unicodedata.normalize("NFD", character)
    base = "".join(point for point in code_points if not "\u0300" <= point <= "\u036f")
    return _LIGATURES.get(base, unicodedata.normalize("NFC", base))
