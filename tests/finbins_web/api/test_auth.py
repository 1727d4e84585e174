import io

import pytest
from django.core.management import call_command

from finbins_web.api.models import Token
from finbins_web.api.tasks import PruneRequestsJob
from finbins_web.core.exceptions import FinBinsError

ADD_URL = "/admin/api/token/add/"


def run_token_command(*arguments):
    stdout = io.StringIO()
    call_command("token", *arguments, stdout=stdout)
    return stdout.getvalue()


def fill_token_form(client, **fields):
    form = client.get(ADD_URL).context["form"]
    return {field.name: field.value() for field in form} | fields


def test_token_command_prints_secret_and_stores_only_its_hash(db, client):
    output = run_token_command("surveys", "--scope", "read,suggest", "--rate", "60")
    [secret] = output.splitlines()
    [stored] = Token.objects.values()
    assert secret[8:40] not in str(stored)
    assert (stored["scopes"], stored["rate"]) == (["read", "suggest"], 60)
    headers = {"Authorization": f"bearer {secret}"}
    assert client.get("/api/v1/firms", headers=headers).status_code == 200
    assert Token.objects.get().last_used_at

    assert run_token_command("surveys", "--revoke") == "Revoked 1 token of surveys.\n"
    assert client.get("/api/v1/firms", headers=headers).status_code == 401


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--scope", "all"], "is not a scope"),
        (["a", "--rate", "0"], "at least one request"),
        ([" "], "name: "),
        (["a", "--revoke"], "has no token"),
    ],
)
def test_token_command_rejects_invalid_arguments(db, arguments, message):
    with pytest.raises(FinBinsError, match=message):
        run_token_command(*arguments)


def test_new_tokens_default_to_read_suggest_and_write(admin_client):
    run_token_command("command")
    admin_client.post(ADD_URL, fill_token_form(admin_client, name="admin"))
    assert dict(Token.objects.values_list("name", "scopes")) == {
        "command": ["read", "suggest", "write"],
        "admin": ["read", "suggest", "write"],
    }


def test_resubmitted_token_form_creates_no_second_token(admin_client):
    fields = fill_token_form(admin_client, name="surveys")
    secret = admin_client.post(ADD_URL, fields).context["secret"]
    reloaded = admin_client.post(ADD_URL, fields)
    assert "already created the token surveys" in reloaded.text and secret not in reloaded.text
    assert Token.objects.count() == 1

    admin_client.post(ADD_URL, fill_token_form(admin_client, name="surveys"))
    assert Token.objects.count() == 2


def test_admin_shows_secret_once_and_supervisor_revokes_token(admin_client, client, create_user):
    fields = fill_token_form(admin_client, name="<b>surveys")
    response = admin_client.post(ADD_URL, fields)
    secret = response.context["secret"]
    assert secret in response.text and "<b>" not in response.text
    assert "no-store" in response["Cache-Control"]
    assert secret not in admin_client.get("/admin/api/token/").text

    client.force_login(create_user("supervisor"))
    assert client.post(ADD_URL, fields).status_code == 403
    action = {"action": "revoke_selected", "_selected_action": Token.objects.get().pk}
    client.post("/admin/api/token/", action)
    assert Token.objects.get().revoked_at


def test_missing_token_gets_401_that_names_the_header(db, client):
    response = client.get("/api/v1/openapi.json")
    assert (response.status_code, response["WWW-Authenticate"]) == (401, "Bearer")
    assert "Authorization: Bearer" in response.json()["detail"]
    assert client.get("/healthz").json() == {"status": "ok"}


def test_token_is_limited_to_its_scopes(api_factory):
    reader, writer = api_factory(scopes=["read"]), api_factory(scopes=["write"])
    assert "scope write" in reader.post("/firms", {"firms": []}, status=403)["detail"]
    reader.post("/suggestions", {"firms": []}, status=403)
    reader.post("/jobs", {"kind": "train"}, status=403)
    writer.submit_firms({"firm_id": "a"})
    writer.get("/firms/a", status=403)
    writer.get("/changes", status=403)
    PruneRequestsJob.enqueue()
    assert (len(reader.get("/jobs")["jobs"]), len(writer.get("/jobs")["jobs"])) == (1, 0)
