"""Events that bring the next scheduled training forward. Model versions are in `scoring`."""

from django.db import models
from django.utils import timezone

from finbins_web.register.models import Scheme


class RetrainingTrigger(models.Model):
    """The time of a monitoring alert, after which fewer new codes justify a training."""

    scheme = models.ForeignKey(Scheme, models.CASCADE, related_name="+")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Retraining trigger of {self.created_at:%Y-%m-%d %H:%M}"
