"""The built-in groups, and the permissions that each of them holds."""

from typing import Any

from django.contrib.auth.models import Group, Permission

CODER, SUPERVISOR, ANALYST, READ_ONLY = GROUP_NAMES = (
    "coder",
    "supervisor",
    "analyst",
    "read-only",
)
_NON_CODERS = (SUPERVISOR, ANALYST, READ_ONLY)

GROUPS_BY_PERMISSION = {
    "jobs.view_job": _NON_CODERS,
    "jobs.change_job": (SUPERVISOR, ANALYST),
    "register.view_firm": GROUP_NAMES,
    "register.view_code": GROUP_NAMES,
    "register.view_codechange": GROUP_NAMES,
    "register.import_files": (SUPERVISOR, ANALYST),
    "register.export_firms": (SUPERVISOR, ANALYST),
    "register.change_scheme": (SUPERVISOR,),
    "register.view_regulatorentry": (SUPERVISOR,),
    "register.change_regulatorentry": (CODER, SUPERVISOR),
    "register.view_feature": _NON_CODERS,
    "register.change_feature": (ANALYST,),
    # Not coders: querying the model with a firm's description would defeat a blind audit.
    "scoring.view_modelversion": _NON_CODERS,
    "scoring.add_modelversion": (SUPERVISOR, ANALYST),
    "scoring.change_modelversion": (SUPERVISOR, ANALYST),
    "scoring.control_automatic": (SUPERVISOR,),
    "review.view_case": GROUP_NAMES,
    "review.add_decision": (CODER, SUPERVISOR),
    "review.decide_referred": (SUPERVISOR,),
    # Only coders: users who can export the register or read other answers cannot be kept blind.
    "review.add_answer": (CODER,),
    "review.view_audit": _NON_CODERS,
    "review.change_audit": (SUPERVISOR,),
    "search.view_search": _NON_CODERS,
    "search.add_search": (ANALYST,),
    "banks.view_study": _NON_CODERS,
    "banks.add_study": (SUPERVISOR, ANALYST),
    "banks.change_study": (SUPERVISOR, ANALYST),
    "banks.change_move": (SUPERVISOR, ANALYST),
    "monitoring.view_week": _NON_CODERS,
    "monitoring.change_alert": (SUPERVISOR, ANALYST),
    "statistics.view_sectorrule": _NON_CODERS,
    "statistics.add_sectorrule": (ANALYST,),
    "statistics.change_sectorrule": (ANALYST,),
    "statistics.delete_sectorrule": (ANALYST,),
    "statistics.view_sectoroverride": _NON_CODERS,
    "statistics.add_sectoroverride": (ANALYST,),
    "statistics.change_sectoroverride": (ANALYST,),
    "statistics.delete_sectoroverride": (ANALYST,),
    # No group adds tokens: a token can read and change the whole register.
    "api.view_token": (SUPERVISOR,),
    "api.change_token": (SUPERVISOR,),
}


def create_groups(**_: Any) -> None:
    """Create missing groups and grants, and keep any other grants that an administrator made."""
    rows = Permission.objects.values_list("content_type__app_label", "codename", "pk")
    permission_ids = {f"{app_label}.{codename}": pk for app_label, codename, pk in rows}
    for group_name in GROUP_NAMES:
        group, _created = Group.objects.get_or_create(name=group_name)
        group.permissions.add(
            *(
                permission_ids[permission]
                for permission, group_names in GROUPS_BY_PERMISSION.items()
                if group_name in group_names
            )
        )
