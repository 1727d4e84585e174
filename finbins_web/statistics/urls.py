from django.urls import path

from finbins_web.core.views import admin_view
from finbins_web.statistics.views import show_statistics

urlpatterns = [
    path("totals/", admin_view(show_statistics, "statistics.view_sectorrule"), name="statistics"),
]
