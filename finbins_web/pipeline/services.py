"""Enqueue imports and changes of scheme, for commands and views."""

from collections.abc import Sequence
from typing import BinaryIO

from django.contrib.auth.models import User
from django.db import transaction

from finbins_web.jobs.models import Job
from finbins_web.pipeline.scheme_change import prepare_recoding
from finbins_web.pipeline.tasks import FollowUp, ImportArguments, ImportJob, RecodeJob
from finbins_web.register.models import Scheme
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.services import store_upload


@transaction.atomic
def start_import(
    *,
    kind: str,
    file: BinaryIO,
    name: str,
    options: ReadOptions,
    scheme: str | None = None,
    code_list: BinaryIO | None = None,
    language: str | None = None,
    use: Sequence[str] = (),
    follow_up: FollowUp = "score",
    user: User | None = None,
) -> Job:
    """Store `file`, and enqueue its import by the importer `kind`.

    `name` identifies the file in messages. `scheme` is a scheme's key, or the name of the
    `code_list`; it is adopted only if the import succeeds. `use` names features to keep even if
    they leak the code.
    """
    # Fixed now, because the register may change scheme while the job waits.
    if not scheme and (current := Scheme.get_current()):
        scheme = current.key
    arguments: ImportArguments = {
        "kind": kind,
        "name": name,
        "upload": store_upload(file=file, name=name).pk,
        "options": options.to_json(),
        "scheme": scheme,
        "code_list": store_upload(file=code_list, name=str(scheme)).pk if code_list else None,
        "language": language,
        "use": list(use),
        "then": follow_up,
    }
    return ImportJob.enqueue(arguments, user=user)


def start_recoding(*, new_scheme: Scheme, user: User | None = None) -> Job:
    """Validate the correspondence to `new_scheme`, and enqueue the change to it."""
    prepare_recoding(new_scheme=new_scheme)
    return RecodeJob.enqueue({"scheme": new_scheme.pk}, user=user)
