from django.contrib.auth.models import Group, Permission

from finbins_web.accounts.groups import create_groups


def test_create_groups_restores_defaults_and_keeps_extra_grants(db):
    group = Group.objects.get(name="coder")
    group.permissions.set(Permission.objects.filter(codename="export_firms"))
    create_groups()
    assert set(group.permissions.values_list("codename", flat=True)) == {
        "add_answer",
        "add_decision",
        "change_regulatorentry",
        "export_firms",
        "view_case",
        "view_code",
        "view_codechange",
        "view_firm",
    }
