from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate


class AccountsConfig(AppConfig):
    name = "finbins_web.accounts"

    def ready(self) -> None:
        from finbins_web.accounts.groups import create_groups

        # Django renames and creates permissions app by app, so all exist only after the last.
        *_, last_app = (app for app in apps.get_app_configs() if app.models_module)
        post_migrate.connect(create_groups, sender=last_app)
