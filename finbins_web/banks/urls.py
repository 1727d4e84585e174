from django.urls import path

from finbins_web.banks import views
from finbins_web.core.views import admin_view

_PERMISSION = "banks.view_study"

urlpatterns = [
    path("banks/find/", admin_view(views.list_banks, _PERMISSION), name="banks"),
    path("banks/find/<path:reference>/", admin_view(views.show_bank, _PERMISSION), name="bank"),
    path("banks/merger/", admin_view(views.show_merger, _PERMISSION), name="bank-merger"),
    path("banks/moves/", admin_view(views.list_moves, _PERMISSION), name="bank-moves"),
    path("banks/studies/", admin_view(views.list_studies, _PERMISSION), name="bank-studies"),
    path(
        "banks/studies/job/<int:job_id>/",
        admin_view(views.show_study_job, _PERMISSION),
        name="bank-study-job",
    ),
    path(
        "banks/studies/<int:study_id>/",
        admin_view(views.show_study, _PERMISSION),
        name="bank-study",
    ),
    path(
        "banks/studies/<int:study_id>/<name>",
        admin_view(views.download_study_file, _PERMISSION),
        name="bank-file",
    ),
]
