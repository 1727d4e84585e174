import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
from django.db import connection, transaction

from finbins_web.api import limits
from finbins_web.core.sql import execute_sql
from finbins_web.register.models import Code, CodeChange, Firm
from finbins_web.review.services.decisions import recode_firm

INSERT_CHANGE_SQL = """
    INSERT INTO register_codechange (firm_id, scheme_id, source, created_at)
    SELECT firm.id, scheme.id, 'coder', clock_timestamp()
    FROM register_firm AS firm, register_scheme AS scheme RETURNING id
"""


def read_feed(api, cursor, limit=1000):
    """Return every change after `cursor`, and the next cursor."""
    changes = []
    while True:
        page = api.get(f"/changes?cursor={cursor}&limit={limit}")
        changes += page["changes"]
        cursor = page["cursor"]
        if not page["more"]:
            return changes, cursor


def test_feed_is_followed_from_start_or_now(api):
    assert read_feed(api, "now") == ([], "start")
    api.submit_firms({"firm_id": "a", "code": "64191"}, {"firm_id": "b", "code": "64192"})
    _, now_cursor = read_feed(api, "now")
    api.submit_firms({"firm_id": "a", "code": "65110"})
    changes, cursor = read_feed(api, "start", limit=2)
    assert [(change["firm_id"], change["previous_code"], change["code"]) for change in changes] == [
        ("a", None, "64191"),
        ("b", None, "64192"),
        ("a", "64191", "65110"),
    ]
    assert read_feed(api, now_cursor) == (changes[2:], cursor)
    assert read_feed(api, cursor) == ([], cursor)
    api.get("/changes?cursor=yesterday", status=422)


def test_feed_reports_coder_decision(api, create_user):
    api.submit_firms({"firm_id": "a", "code": "64191"})
    _, cursor = read_feed(api, "now")
    code = Code.objects.get(code="64192")
    firm_id, user = Firm.objects.get().pk, create_user("supervisor")
    recode_firm(firm_id=firm_id, scheme=code.scheme, code=code, user=user, reason="A mutual")
    [change], _ = read_feed(api, cursor)
    assert (change["source"], change["by"], change["code"]) == ("coder", "supervisor", "64192")
    assert api.get("/firms/a/history")["history"][-1] == change


def test_feed_rejects_cursor_lost_in_restore_and_accepts_earlier_one(api):
    api.submit_firms({"firm_id": "a", "code": "64191"})
    [kept_change], cursor_before = read_feed(api, "start")
    with transaction.atomic():
        api.submit_firms({"firm_id": "a", "code": "64192"})
        [lost_change], cursor_after = read_feed(api, cursor_before)
        transaction.set_rollback(True)
    execute_sql("SELECT setval('register_codechange_id_seq', %(id)s)", kept_change)
    api.submit_firms({"firm_id": "a", "code": "65110"})
    assert "restored" in api.get(f"/changes?cursor={cursor_after}", status=410)["detail"]
    [change], _ = read_feed(api, cursor_before)
    assert (change["id"], change["code"]) == (lost_change["id"], "65110")


def test_feed_returns_each_change_once_as_soon_as_it_commits(transactional_db, api):
    api.submit_firms({"firm_id": "a"})
    writers = [psycopg.connect(**connection.get_connection_params()) for _ in range(3)]
    pending_ids = {writer: [] for writer in writers}
    rng, committed_ids, read_ids, cursor = random.Random(1), [], [], "start"
    try:
        for _ in range(200):
            writer, draw = rng.choice(writers), rng.random()
            if draw < 0.5:
                pending_ids[writer] += writer.execute(INSERT_CHANGE_SQL).fetchone()
            elif draw < 0.75:
                writer.commit()
                committed_ids += pending_ids[writer]
                pending_ids[writer] = []
            elif draw < 0.85:
                writer.rollback()
                pending_ids[writer] = []
            else:
                changes, cursor = read_feed(api, cursor, limit=rng.choice([2, 50]))
                read_ids += [change["id"] for change in changes]
                assert sorted(read_ids) == sorted(committed_ids)
    finally:
        for writer in writers:
            writer.close()
    assert read_ids != sorted(read_ids), "no change was committed after a later id was read"
    assert [change["id"] for change in read_feed(api, "start", 7)[0]][: len(read_ids)] == read_ids


def test_concurrent_batches_in_opposite_orders_all_succeed(transactional_db, api_factory):
    clients = [api_factory(f"client {index}") for index in range(4)]
    clients[0].submit_firms()

    def send_batch(index):
        code = ["64191", "64192"][index % 2]
        firms = [{"firm_id": f"F{i}", "code": code, "figures": {"Q": index}} for i in range(200)]
        try:
            return clients[index].submit_firms(*firms[:: 1 if index % 2 else -1])
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as executor:
        assert [len(results) for results in executor.map(send_batch, range(4))] == [200] * 4
    changes, _ = read_feed(clients[0], "start")
    assert Firm.objects.count() == 200 and len(changes) == CodeChange.objects.count()
    current_codes = Firm.objects.values_list("reference", "codings__code__code")
    assert {change["firm_id"]: change["code"] for change in changes} == dict(current_codes)


def test_submit_times_out_on_firm_locked_by_import(transactional_db, api, monkeypatch):
    monkeypatch.setattr(limits, "LOCK_RETRY_TIMEOUT", 0.3)
    api.submit_firms({"firm_id": "a"})
    with psycopg.connect(**connection.get_connection_params()) as importer:
        importer.execute("UPDATE register_firm SET name = 'Imported'")
        api.post("/firms", {"firms": [{"firm_id": "a"}, {"firm_id": "b"}]}, status=503)
    assert Firm.objects.get().name == "Imported"
