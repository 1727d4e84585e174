from django.urls import path

from finbins_web.core.views import admin_view
from finbins_web.monitoring import views

_VIEW, _DISMISS = "monitoring.view_week", "monitoring.change_alert"

urlpatterns = [
    path("monitoring/", admin_view(views.show_monitoring, _VIEW), name="monitoring"),
    path(
        "alerts/<int:alert_id>/dismiss/", admin_view(views.dismiss_alert, _DISMISS), name="dismiss"
    ),
]
