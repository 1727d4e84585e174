from typing import Any

from django.apps import AppConfig, apps
from django.db.models.signals import pre_migrate


def _clear_fingerprint(**_: Any) -> None:
    from finbins_web.local.schema import store_fingerprint

    store_fingerprint(None)  # The migration may run backwards, or fail part of the way.


class LocalConfig(AppConfig):
    name = "finbins_web.local"

    def ready(self) -> None:
        pre_migrate.connect(_clear_fingerprint, sender=apps.get_app_config("auth"))
