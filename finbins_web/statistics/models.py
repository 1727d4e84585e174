"""The mapping from codes and firms to the financial sub-sectors of ESA 2010."""

from django.db import models

from finbins_web.register.models import Code, Firm


class Sector(models.TextChoices):
    CENTRAL_BANK = "S.121", "Central bank"
    DEPOSIT_TAKERS = "S.122", "Deposit-taking corporations except the central bank"
    MONEY_MARKET_FUNDS = "S.123", "Money market funds"
    INVESTMENT_FUNDS = "S.124", "Non-MMF investment funds"
    INTERMEDIARIES = "S.125", "Other financial intermediaries"
    AUXILIARIES = "S.126", "Financial auxiliaries"
    CAPTIVES = "S.127", "Captive financial institutions and money lenders"
    INSURERS = "S.128", "Insurance corporations"
    PENSION_FUNDS = "S.129", "Pension funds"
    OUTSIDE = "other", "Outside the financial sector"


_SECTOR_CHOICES = {
    sector.value: sector.label if sector == Sector.OUTSIDE else f"{sector.value} {sector.label}"
    for sector in Sector
}


class SectorRule(models.Model):
    """The sub-sector of a code and of its descendants, unless they have a rule of their own."""

    code = models.OneToOneField(Code, models.PROTECT, related_name="+")
    sector = models.CharField("sub-sector", max_length=5, choices=_SECTOR_CHOICES)

    class Meta:
        verbose_name = "sub-sector rule"
        ordering = ["code__code"]

    def __str__(self) -> str:
        return str(self.code)


class SectorOverride(models.Model):
    """A firm's sub-sector, regardless of its code."""

    firm = models.OneToOneField(Firm, models.PROTECT, related_name="+")
    sector = models.CharField("sub-sector", max_length=5, choices=_SECTOR_CHOICES)
    reason = models.TextField(blank=True)

    class Meta:
        verbose_name = "sub-sector override"

    def __str__(self) -> str:
        return str(self.firm)
