"""The root URL configuration. Pages live under /admin/, ahead of the admin site's catch-all."""

from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("", include("finbins_web.api.urls")),
    path("admin/", include("finbins_web.accounts.urls")),
    path("admin/", include("finbins_web.review.urls")),
    path("admin/", include("finbins_web.pipeline.urls")),
    path("admin/", include("finbins_web.search.urls")),
    path("admin/", include("finbins_web.banks.urls")),
    path("admin/", include("finbins_web.lifecycle.urls")),
    path("admin/", include("finbins_web.monitoring.urls")),
    path("admin/", include("finbins_web.statistics.urls")),
    path("admin/", admin.site.urls),
]
