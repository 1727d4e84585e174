from django.urls import path

from finbins_web.core.views import admin_view
from finbins_web.pipeline import views

_IMPORT, _LINK = "register.import_files", "register.change_regulatorentry"

urlpatterns = [
    path("import/", admin_view(views.upload_file, _IMPORT), name="import"),
    path("import/<int:job_id>/", admin_view(views.show_import, _IMPORT), name="imported"),
    path(
        "import/<int:job_id>/bad-rows/",
        admin_view(views.download_bad_rows, _IMPORT),
        name="bad-rows",
    ),
    path("export/", admin_view(views.export_register, "register.export_firms"), name="export"),
    path(
        "scheme/", admin_view(views.recode_register, "register.change_scheme"), name="change-scheme"
    ),
    path("links/", admin_view(views.show_next_link, _LINK), name="doubtful-links"),
    path("links/<int:entry_id>/", admin_view(views.review_link, _LINK), name="link"),
]
