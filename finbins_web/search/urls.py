from django.urls import path

from finbins_web.core.views import admin_view
from finbins_web.search import views

urlpatterns = [
    path("searches/", admin_view(views.list_searches, views.VIEW_PERMISSION), name="searches"),
    path(
        "searches/<int:search_id>/",
        admin_view(views.show_search, views.VIEW_PERMISSION),
        name="search",
    ),
    path(
        "searches/<int:search_id>/<name>",
        admin_view(views.download_file, views.VIEW_PERMISSION),
        name="search-file",
    ),
]
