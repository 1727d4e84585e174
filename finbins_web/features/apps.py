"""Upgrade the feature store's schema after Django's migrations."""

from typing import Any

from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate


def _upgrade_feature_store(using: str, **_: Any) -> None:
    # Imported late: Alembic is slow to load, and only `migrate` needs it.
    from finbins_web.features.schema import upgrade_schema

    upgrade_schema(using)


class FeaturesConfig(AppConfig):
    name = "finbins_web.features"

    def ready(self) -> None:
        # Django signals only apps that have models, and the store's views read the register.
        post_migrate.connect(_upgrade_feature_store, sender=apps.get_app_config("register"))
