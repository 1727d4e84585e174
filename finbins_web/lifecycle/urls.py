from django.urls import path

from finbins_web.core.views import admin_view
from finbins_web.lifecycle import views

_VIEW, _TRAIN = "scoring.view_modelversion", "scoring.add_modelversion"

urlpatterns = [
    path("models/", admin_view(views.list_versions, _VIEW), name="models"),
    path("train/", admin_view(views.train_version, _TRAIN), name="train"),
    path("try/", admin_view(views.try_description, _VIEW), name="try"),
    path("models/<int:version_id>/", admin_view(views.show_version, _VIEW), name="model"),
    path(
        "models/<int:version_id>/act/",
        admin_view(views.control_version, _VIEW),
        name="model-action",
    ),
    path(
        "models/<int:version_id>/try/", admin_view(views.try_description, _VIEW), name="try-model"
    ),
]
