from django.apps import AppConfig


class ApiConfig(AppConfig):
    name = "finbins_web.api"
    verbose_name = "API"
