from django.urls import URLPattern, path

from finbins_web.core.views import admin_view
from finbins_web.review.views import audits, cases, register
from finbins_web.review.views.audits import MANAGE_AUDITS
from finbins_web.review.views.base import View, catch_errors
from finbins_web.review.views.cases import DECIDE_CASES

VIEW_CASES = "review.view_case"
VIEW_AUDITS = "review.view_audit"
ANSWER_AUDITS = "review.add_answer"
VIEW_FIRMS = "register.view_firm"
VIEW_CODES = "register.view_code"
VIEW_HISTORY = "register.view_codechange"


def _create_path(route: str, view: View, permission: str, name: str) -> URLPattern:
    return path(route, admin_view(catch_errors(view), permission), name=name)


urlpatterns = [
    _create_path("review/queue/", cases.show_queue, VIEW_CASES, "queue"),
    _create_path("review/next/", cases.show_next_case, DECIDE_CASES, "next-case"),
    _create_path("review/case/<int:case_id>/", cases.show_case, VIEW_CASES, "case"),
    _create_path("review/case/<int:case_id>/hold/", cases.renew_lease, DECIDE_CASES, "case-lease"),
    _create_path("review/undo/<int:decision_id>/", cases.submit_undo, DECIDE_CASES, "undo"),
    _create_path("audit/next/", audits.show_next_audit, ANSWER_AUDITS, "next-audit"),
    _create_path("audit/<int:audit_id>/", audits.show_audit, ANSWER_AUDITS, "audit"),
    _create_path("audit/<int:audit_id>/hold/", audits.renew_lease, ANSWER_AUDITS, "audit-lease"),
    _create_path("audits/", audits.list_audits, VIEW_AUDITS, "audits"),
    _create_path("audits/<int:audit_id>/", audits.show_settlement_form, MANAGE_AUDITS, "settle"),
    _create_path("firms/", register.list_firms, VIEW_FIRMS, "firms"),
    _create_path("firms/<int:firm_id>/", register.show_firm, VIEW_FIRMS, "firm"),
    _create_path("firms/<int:firm_id>/evidence/", cases.show_evidence, VIEW_CASES, "evidence"),
    _create_path("firms/<int:firm_id>/recode/", cases.show_recode_form, DECIDE_CASES, "recode"),
    _create_path("history/", register.list_code_changes, VIEW_HISTORY, "history"),
    _create_path("codes/", register.list_codes, VIEW_CODES, "codes"),
    _create_path("codes/found/", register.list_code_matches, VIEW_CODES, "code-matches"),
]
