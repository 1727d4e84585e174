from django.urls import path

from finbins_web.accounts import views

urlpatterns = [path("login/", views.log_in)]
