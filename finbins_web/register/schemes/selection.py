"""Resolve the scheme that a user names, and select the register's current one."""

from pathlib import Path, PurePath

import Stemmer
from django.db import transaction

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.register.models import Coding, Scheme
from finbins_web.register.schemes.builder import BUILT_IN_SCHEMES, UK_SIC_KEY, build_built_in_scheme
from finbins_web.register.schemes.code_lists import load_code_list
from finbins_web.register.schemes.storage import edit_scheme
from finbins_web.tables.options import ReadOptions

OWN_SCHEME_KEY = "own"


def select_scheme(
    *, name: str | None, code_list: Path | None = None, language: str | None = None
) -> Scheme:
    """Return `get_or_create_scheme` of the arguments, and make it the current scheme.

    Raises `ConflictError` if firms have codes in another scheme.
    """
    current = Scheme.get_current()
    if current and name in (None, current.key) and not code_list and not language:
        return current
    with transaction.atomic():
        acquire_transaction_lock(AdvisoryLock.SCHEMES)
        scheme = get_or_create_scheme(name, code_list, language)
        current = Scheme.get_current()
        if current and current != scheme:
            if Coding.objects.filter(scheme=current, code__isnull=False).exists():
                raise ConflictError(
                    f"The register is coded in {current}, not in {scheme}. Leave --scheme out,"
                    f" or move the register with: finbins recode --to {name}"
                )
            Scheme.objects.filter(pk=current.pk).update(is_current=False)
        if current != scheme:
            scheme.is_current = True
            scheme.save(update_fields=["is_current"])
        return scheme


@transaction.atomic
def get_or_create_scheme(
    name: str | None, code_list: Path | None = None, language: str | None = None
) -> Scheme:
    """Return the scheme `name`, loading it if it is new. None means the current one, or UK SIC.

    With the file `code_list`, `name` is that file's name, whose last component is the scheme's key.
    `language`, if given, replaces the scheme's.
    """
    if code_list:
        scheme = _load_from_code_list(name or code_list.name, code_list)
    elif name is None:
        scheme = Scheme.get_current() or _get_or_create_by_name(UK_SIC_KEY)
    else:
        scheme = _get_or_create_by_name(name)
    if language and (language := _validate_language(language)) != scheme.language:
        scheme.language = language
        scheme.save(update_fields=["language"])
    return scheme


def _get_or_create_by_name(name: str) -> Scheme:
    key = name.strip().lower()
    if key not in (*BUILT_IN_SCHEMES, OWN_SCHEME_KEY):
        key = PurePath(name).name
    matching = Scheme.objects.filter(key=key)
    if scheme := matching.first():
        return scheme
    acquire_transaction_lock(AdvisoryLock.SCHEMES)
    return matching.first() or _create_scheme(key, name)


def _create_scheme(key: str, name: str) -> Scheme:
    if key == OWN_SCHEME_KEY:
        return Scheme.objects.create(key=key, name="Own codes", origin=Scheme.Origin.OWN)
    if key not in BUILT_IN_SCHEMES:
        keys = dict.fromkeys(
            [*BUILT_IN_SCHEMES, OWN_SCHEME_KEY, *Scheme.objects.values_list("key", flat=True)]
        )
        raise InvalidInputError(
            f'There is no scheme or file "{name}". Give the path of a code list, or one of:'
            f" {', '.join(keys)}."
        )
    built_in = BUILT_IN_SCHEMES[key]
    scheme = Scheme.objects.create(
        key=key, name=built_in.name, language=built_in.language, origin=Scheme.Origin.BUILT_IN
    )
    with edit_scheme(scheme) as edit:
        edit.builder = build_built_in_scheme(key)
    return scheme


def _load_from_code_list(name: str, path: Path) -> Scheme:
    acquire_transaction_lock(AdvisoryLock.SCHEMES)
    key = PurePath(name).name[:200]
    if key.lower() in (*BUILT_IN_SCHEMES, OWN_SCHEME_KEY):
        raise InvalidInputError(
            f'The code list "{name}" has the name of a built-in scheme. Rename the file.'
        )
    defaults = {"name": key, "origin": Scheme.Origin.CODE_LIST}
    scheme, is_new = Scheme.objects.get_or_create(key=key, defaults=defaults)
    load_code_list(scheme=scheme, path=path, name=name, options=ReadOptions(), retire_absent=True)
    # Only NAF ends its codes like 64.19Z.
    if is_new and scheme.codes.filter(code__regex=r"^\d\d\.?\d\dZ$").exists():
        scheme.language = BUILT_IN_SCHEMES["naf-2"].language
        scheme.save(update_fields=["language"])
    return scheme


def _validate_language(language: str) -> str:
    languages = [name for name in Stemmer.algorithms() if "porter" not in name]
    if language.strip().lower() not in languages:
        raise InvalidInputError(
            f'"{language}" is not a supported language: {", ".join(languages)}.'
        )
    return language.strip().lower()
