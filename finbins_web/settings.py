"""Django's settings. Deployment options come from FINBINS_* variables (docs/operations.md)."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from django.utils.csp import CSP
from django.utils.functional import lazy

from finbins_web.local.installation import Installation

_PACKAGE = Path(__file__).parent
_installation = Installation.from_environment()

FINBINS_HOME = _installation.directory
FINBINS_DEMO = _installation.demo
FINBINS_BROKER_URL = _installation.broker_url
FINBINS_URL = os.environ.get("FINBINS_URL", "").rstrip("/")  # The public base URL.
FINBINS_DEBUG = os.environ.get("FINBINS_DEBUG") == "1"  # Full tracebacks in logs, never in pages.

DEBUG = False
# Lazy, so that a command which signs nothing writes nothing to disk.
SECRET_KEY = (
    os.environ.get("FINBINS_SECRET_KEY") or lazy(cache(_installation.get_secret_key), str)()
)
DATABASES = {"default": _installation.get_database_settings()}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "finbins_web.urls"
WSGI_APPLICATION = "finbins_web.wsgi.application"

INSTALLED_APPS = [
    "unfold",
    "unfold.contrib.filters",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django.contrib.humanize",
    "django.contrib.postgres",
    "ninja",
    "finbins_web.accounts",
    "finbins_web.jobs",
    "finbins_web.tables",
    "finbins_web.register",
    "finbins_web.features",
    "finbins_web.scoring",
    "finbins_web.review",
    "finbins_web.lifecycle",
    "finbins_web.search",
    "finbins_web.banks",
    "finbins_web.monitoring",
    "finbins_web.statistics",
    "finbins_web.pipeline",
    "finbins_web.api",
    "finbins_web.local",
]

# The kinds of file that can be imported, in the order of the upload page.
IMPORTER_CLASSES = [
    "finbins_web.register.importers.FirmImporter",
    "finbins_web.register.importers.ReturnImporter",
    "finbins_web.register.importers.QuestionImporter",
    "finbins_web.register.importers.PermissionImporter",
    "finbins_web.register.importers.CodeListImporter",
    "finbins_web.register.importers.IndexImporter",
    "finbins_web.banks.importers.BankImporter",
]

# Every subclass of jobs.base.JobDefinition.
JOB_CLASSES = [
    "finbins_web.register.tasks.LinkJob",
    "finbins_web.review.tasks.IndexNamesJob",
    "finbins_web.lifecycle.tasks.TrainJob",
    "finbins_web.lifecycle.tasks.ScoreJob",
    "finbins_web.lifecycle.tasks.RecalibrateJob",
    "finbins_web.lifecycle.tasks.WithdrawJob",
    "finbins_web.pipeline.tasks.ImportJob",
    "finbins_web.pipeline.tasks.RecodeJob",
    "finbins_web.search.tasks.PlanSearchJob",
    "finbins_web.search.tasks.RunSearchJob",
    "finbins_web.banks.tasks.BankStudyJob",
    "finbins_web.banks.tasks.PlaceBanksJob",
    "finbins_web.api.tasks.LoadJob",
    "finbins_web.api.tasks.CatchUpJob",
    "finbins_web.api.tasks.PruneRequestsJob",
    "finbins_web.monitoring.tasks.MonitorJob",
    "finbins_web.monitoring.tasks.CheckReturnsJob",
    "finbins_web.monitoring.tasks.EnforceTargetJob",
    "finbins_web.monitoring.tasks.MailAlertsJob",
    "finbins_web.monitoring.tasks.PruneModelsJob",
]

MIDDLEWARE = [
    "finbins_web.local.hosts.reject_unknown_hosts",
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "finbins_web.api.admission.AdmissionMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
]

# No page loads an asset from another host. The admin theme and Plotly need inline scripts and eval.
SECURE_CSP = {
    "default-src": [CSP.SELF, CSP.UNSAFE_INLINE, CSP.UNSAFE_EVAL, "data:", "blob:"],
    "form-action": [CSP.SELF],
}

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_PACKAGE / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

UNFOLD = {
    "SITE_TITLE": "FinBins",
    "SITE_HEADER": "FinBins",
    "SITE_URL": None,
    "SITE_SYMBOL": "account_tree",
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": "/static/finbins/icon.svg"}],
    "COLORS": {
        "primary": {
            "50": "#f0f7fd",
            "100": "#dceefb",
            "200": "#bfe0f8",
            "300": "#9dd0f6",
            "400": "#7cc0f5",
            "500": "#4aa3e8",
            "600": "#0b62a4",
            "700": "#0a5289",
            "800": "#0b446f",
            "900": "#0d395c",
            "950": "#09243d",
        }
    },
    "SIDEBAR": {"navigation": "finbins_web.core.navigation.build_sidebar"},
    "DASHBOARD_CALLBACK": "finbins_web.dashboard.build_dashboard_context",
    "ENVIRONMENT": "finbins_web.core.navigation.get_environment_label",
}

_plotly = find_spec("plotly")  # Found but not imported, which is slow.
assert _plotly and _plotly.origin
STATIC_URL = "/static/"
STATICFILES_DIRS = [_PACKAGE / "static", ("plotly", Path(_plotly.origin).with_name("package_data"))]
WHITENOISE_USE_FINDERS = True

LANGUAGE_CODE = "en-gb"
TIME_ZONE = "UTC"
USE_TZ = True

LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("UserAttributeSimilarity", "MinimumLength", "CommonPassword", "NumericPassword")
]
# Browsers share cookies between ports, so two installations would log each other out.
SESSION_COOKIE_NAME = "finbins" if _installation.external else f"finbins-{_installation.tag}"

_url = urlsplit(FINBINS_URL)
_hosts = [_url.hostname, *os.environ.get("FINBINS_ALLOWED_HOSTS", "").split(",")]
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *(host.strip() for host in _hosts if host)]
CSRF_TRUSTED_ORIGINS = [f"{_url.scheme}://{_url.netloc}"] if _url.netloc else []
if _url.scheme == "https":
    SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    SECURE_REDIRECT_EXEMPT = ["^healthz$"]
    SECURE_HSTS_SECONDS = 365 * 24 * 3600

# HSTS `includeSubDomains` and `preload` would bind other hosts for a year, and mail is optional.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021", "mail.E001"]

_smtp_port = int(os.environ.get("FINBINS_EMAIL_PORT") or 587)
_smtp_mailer = {
    "BACKEND": "django.core.mail.backends.smtp.EmailBackend",
    "OPTIONS": {
        "host": os.environ.get("FINBINS_EMAIL_HOST"),
        "port": _smtp_port,
        "username": os.environ.get("FINBINS_EMAIL_USER"),
        "password": os.environ.get("FINBINS_EMAIL_PASSWORD"),
        "use_ssl": _smtp_port == 465,
        "use_tls": _smtp_port != 465 and os.environ.get("FINBINS_EMAIL_TLS") != "0",
        "timeout": 20,
    },
}
_dummy_mailer = {"BACKEND": "django.core.mail.backends.dummy.EmailBackend"}
MAILERS = {"default": _smtp_mailer if os.environ.get("FINBINS_EMAIL_HOST") else _dummy_mailer}
DEFAULT_FROM_EMAIL = os.environ.get("FINBINS_EMAIL_FROM") or "finbins@localhost"

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "default": {
            "class": "logging.Formatter"
            if FINBINS_DEBUG
            else "finbins_web.local.logs.JsonLinesFormatter",
            "format": "%(asctime)s %(levelname)s %(name)s %(message)s",
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "default"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        **{
            f"finbins_web.{name}": {"level": "INFO"}
            for name in ("jobs.worker", "scoring", "lifecycle", "monitoring")
        },
    },
}
