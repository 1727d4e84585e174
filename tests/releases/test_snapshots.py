"""The names that users' programs depend on change only when a snapshot is updated on purpose.

These tests use only commands and URL paths, so they also run on a checkout of a release.
"""

import argparse
import csv
import io
import json
from pathlib import Path

import pytest
from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command, get_commands, load_command_class
from prometheus_client.parser import text_string_to_metric_families
from releases.replay import restore_backup


def remove_prose(node):
    """Drop OpenAPI's `description` and `summary` texts, but not properties with those names."""
    if isinstance(node, list):
        return [remove_prose(item) for item in node]
    if isinstance(node, dict):
        return {
            key: remove_prose(value)
            for key, value in node.items()
            if not (key in ("description", "summary") and isinstance(value, str))
        }
    return node


def describe_parser(parser, inherited_flags):
    """Map each flag, or each positional argument's index, to how it is parsed."""
    arguments = {}
    for action in parser._actions:
        if inherited_flags & set(action.option_strings):
            continue
        choices = action.choices
        if isinstance(action, argparse._SubParsersAction):
            choices = {name: describe_parser(sub, inherited_flags) for name, sub in choices.items()}
        elif isinstance(choices, range):
            choices = f"{choices[0]} to {choices[-1]}"
        elif choices is not None:
            choices = sorted(choices)
        positional_count = sum(not name.startswith("-") for name in arguments)
        arguments[", ".join(action.option_strings) or f"positional {positional_count}"] = {
            "action": type(action).__name__.strip("_"),
            "nargs": action.nargs,
            "required": action.required,
            "choices": choices,
            "default": action.default,
        }
    return arguments


def list_key_paths(node, prefix=""):
    """Return the dotted path of every key in a JSON value; `[]` stands for any list index."""
    if isinstance(node, list):
        return {path for item in node for path in list_key_paths(item, f"{prefix}[]")}
    if isinstance(node, dict) and node:
        return {
            path
            for key, value in node.items()
            for path in {f"{prefix}.{key}"} | list_key_paths(value, f"{prefix}.{key}")
        }
    return set()


def read_field_names(content):
    """Return the key paths of a JSON object, or the header of a CSV file."""
    text = content.decode("utf-8-sig")
    if text.startswith("{"):
        return sorted(list_key_paths(json.loads(text)))
    return next(csv.reader(io.StringIO(text)))


@pytest.fixture
def stored_installation(transactional_db, run_jobs):
    restore_backup(Path(__file__).parent / "0.1.0")


def test_openapi_document_matches_snapshot(admin_client, assert_matches_snapshot):
    document = admin_client.get("/api/v1/openapi.json").json()
    assert_matches_snapshot("openapi", remove_prose(document))


def test_command_options_match_snapshot(assert_matches_snapshot):
    inherited_flags = set(BaseCommand().create_parser("finbins", "")._option_string_actions)
    options = {
        name: describe_parser(
            load_command_class(app, name).create_parser("finbins", name), inherited_flags
        )
        for name, app in get_commands().items()
        if app.startswith("finbins_web.")
    }
    assert_matches_snapshot("commands", options)


def test_export_columns_match_snapshot(
    stored_installation, client, tmp_path, assert_matches_snapshot
):
    columns = {}
    for command in (
        "export",
        "export --as-of 2100-01-01",
        "export --changes-since 2000-01-01",
        "statistics --by 2",
        "statistics --by 2 --flows-since 2000-01-01",
    ):
        call_command(*command.split(), "--out", str(tmp_path / "out.csv"))
        columns[f"finbins {command}"] = read_field_names((tmp_path / "out.csv").read_bytes())

    for command in ("search --resume 1", "cluster"):
        directory = tmp_path / command.split()[0]
        call_command(*command.split(), "--out", str(directory))
        for path in directory.iterdir():
            is_report = path.suffix == ".html"
            names = [] if is_report else read_field_names(path.read_bytes())
            columns[f"finbins {directory.name}: {path.name}"] = names

    client.force_login(User.objects.create_superuser("administrator"))
    upload = io.BytesIO(b"firm_id,name,period\nA,Good Ltd,2025\nB,Bad Ltd,never\n")
    upload.name = "firms.csv"
    form = {"kind": "firms", "file": upload, "skip_bad_rows": "on"}
    import_url = client.post("/admin/import/", form).url
    call_command("score")  # Runs the queued import too.
    urls = {"/admin/import/ID/bad-rows/": f"{import_url}bad-rows/"}
    for url in (
        "/admin/export/?format=csv",
        "/admin/totals/?by=2&download=totals",
        "/admin/totals/?by=2&download=flows",
        "/admin/searches/1/candidates.csv",
        "/admin/searches/1/summary.json",
        "/admin/banks/studies/1/banks.csv",
        "/admin/banks/studies/1/paths.csv",
        "/admin/banks/studies/1/summary.json",
    ):
        urls[url] = url
    for name, url in urls.items():
        response = client.get(url)
        assert response["Content-Disposition"].startswith("attachment"), url
        columns[f"GET {name}"] = read_field_names(response.getvalue())
    assert_matches_snapshot("columns", columns)


def test_metric_names_match_snapshot(stored_installation, client, assert_matches_snapshot):
    call_command("models", "check")  # Fills the weekly metrics, so that their labels appear.
    call_command("token", "prometheus", "--scope", "metrics", stdout=(token := io.StringIO()))
    response = client.get("/metrics", headers={"Authorization": f"Bearer {token.getvalue()[:-1]}"})
    metrics = {
        family.name: {
            "type": family.type,
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in text_string_to_metric_families(response.text)
    }
    assert_matches_snapshot("metrics", metrics)
