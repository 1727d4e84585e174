from django.urls import reverse

from finbins_web.register.models import Feature


def test_feature_admin_shows_exclusion_reason(admin_client):
    feature = Feature.objects.create(
        kind="category", name="old_sic", key="old_sic", exclusion_reason="It copies the code."
    )
    for url in (
        reverse("admin:register_feature_changelist"),
        reverse("admin:register_feature_change", args=[feature.pk]),
    ):
        assert "It copies the code." in admin_client.get(url).text


def test_regulator_entry_admin_shows_linked_firm(admin_client, import_text):
    import_text("id,name,company_number\n1,Harbour Lending,77\n")
    import_text("regulator_id,name,company_number\n10,HL,77\n11,Kestrel,88\n", "permissions")
    content = admin_client.get(reverse("admin:register_regulatorentry_changelist")).text
    assert ">Harbour Lending</a>" in content
    assert ">None found</a>" in content
