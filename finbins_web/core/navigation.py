"""The sidebar menu and the environment label, as callbacks for the `UNFOLD` setting."""

from typing import Any, NamedTuple

from django.conf import settings
from django.http import HttpRequest
from django.urls import reverse


class MenuItem(NamedTuple):
    """A link that users with `permission` see. `icon` is a Material Symbols name."""

    title: str
    url_name: str
    permission: str
    icon: str


MENU = {
    "Review": [
        MenuItem("Next case", "next-case", "review.add_decision", "play_arrow"),
        MenuItem("Queue", "queue", "review.view_case", "list"),
        MenuItem("Blind audit", "next-audit", "review.add_answer", "visibility_off"),
        MenuItem("Audits", "audits", "review.view_audit", "fact_check"),
    ],
    "Register": [
        MenuItem("Firms", "firms", "register.view_firm", "domain"),
        MenuItem("Codes", "codes", "register.view_code", "account_tree"),
        MenuItem("History", "history", "register.view_codechange", "history"),
        MenuItem("Statistics", "statistics", "statistics.view_sectorrule", "bar_chart"),
        MenuItem("Import a file", "import", "register.import_files", "upload"),
        MenuItem("Export", "export", "register.export_firms", "download"),
    ],
    "Regulator": [
        MenuItem("Doubtful links", "doubtful-links", "register.change_regulatorentry", "link"),
        MenuItem(
            "Regulator's entries",
            "admin:register_regulatorentry_changelist",
            "register.view_regulatorentry",
            "verified",
        ),
    ],
    "Models": [
        MenuItem("Features", "admin:register_feature_changelist", "register.view_feature", "list"),
        MenuItem("Feature searches", "searches", "search.view_search", "manage_search"),
        MenuItem("Versions", "models", "scoring.view_modelversion", "deployed_code"),
        MenuItem("Try a description", "try", "scoring.view_modelversion", "edit_note"),
        MenuItem("Train", "train", "scoring.add_modelversion", "model_training"),
        MenuItem("Monitoring", "monitoring", "monitoring.view_week", "monitoring"),
    ],
    "Banks": [
        MenuItem("Studies", "bank-studies", "banks.view_study", "bubble_chart"),
        MenuItem("Find a bank", "banks", "banks.view_study", "account_balance"),
        MenuItem("Moves", "bank-moves", "banks.view_study", "swap_horiz"),
        MenuItem("What-if merger", "bank-merger", "banks.view_study", "merge"),
    ],
    "Administration": [
        MenuItem("Change the scheme", "change-scheme", "register.change_scheme", "swap_horiz"),
        MenuItem("Jobs", "admin:jobs_job_changelist", "jobs.view_job", "sync"),
        MenuItem("People", "admin:auth_user_changelist", "auth.view_user", "group"),
        MenuItem("API tokens", "admin:api_token_changelist", "api.view_token", "key"),
        MenuItem("API docs", "api:openapi-view", "jobs.view_job", "api"),
    ],
}


def build_sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    """Return the sections of `MENU` with the items that `request.user` may open."""
    sections: list[dict[str, Any]] = [
        {"items": [{"title": "Home", "icon": "home", "link": reverse("admin:index")}]}
    ]
    for title, items in MENU.items():
        links = [
            {"title": item.title, "icon": item.icon, "link": reverse(item.url_name)}
            for item in items
            if request.user.has_perm(item.permission)
        ]
        if links:
            sections.append({"title": title, "items": links})
    return sections


def get_environment_label(request: HttpRequest) -> list[str] | None:
    """Return the text and the colour of the header's label, if there is one."""
    return ["Demo: all data are synthetic", "warning"] if settings.FINBINS_DEMO else None
