"""Page latency with a million firms and 100,000 open cases, compared with 1,000 firms.

Both registers are served at once and requested alternately, so that background load slows both.
Each has a model trained on its first 300 firms, and two years of monitoring.
"""

import argparse
import logging
import os
import re
import shutil
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from urllib.parse import urlencode

import django

from benchmarks.measuring import measure_wall_time, print_table

ROUND_COUNT, SLOW_ROUND_COUNT = 30, 3
TRAINING_FIRM_COUNT = 300
_CSRF_TOKEN = "a" * 32  # Any token is valid if the cookie and the form agree.
_PARTIAL_HEADERS = {"X-Partial": "true"}

# 10% of the firms have an open case, 5% a decided case, and 5% an automatic code.
_POPULATE_SQL = """
    INSERT INTO register_firm (id, reference, name, description, size)
    SELECT n, 'R' || n,
           concat_ws(' ', translate(left(md5((n / 3)::text), 7), '0123456789', 'aeioulmnrs'),
                     (ARRAY['Capital', 'Holdings', 'Finance', 'Trust', 'Partners', 'Mutual',
                            'Securities'])[1 + n %% 7], CASE n %% 101 WHEN 0 THEN 'Pensions' END,
                     CASE WHEN n %% 100100 = 700 THEN 'Mutual' END,
                     (ARRAY['Ltd', 'Plc', 'Ltd'])[1 + n %% 3]),
           'Provides financial services of kind ' || n / 30, n::bigint * 7919 %% 500
    FROM generate_series(%(training_firm_count)s + 1, %(firm_count)s) AS n;

    CREATE TEMP VIEW generated AS
    SELECT id, size, description, (hashint8(id) & 1023) / 1024.0 AS uniform,
           codes[1 + abs(hashint8(id)) %% 500:5 + abs(hashint8(id)) %% 500] AS codes,
           CASE id %% 20 WHEN 1 THEN 'coder' WHEN 2 THEN 'model' ELSE 'source' END AS source
    FROM register_firm, (SELECT array_agg(id) AS codes FROM register_code WHERE is_leaf) AS leaves
    WHERE id > %(training_firm_count)s;

    INSERT INTO register_coding (firm_id, scheme_id, code_id, source, recorded_id, model_version)
    SELECT id, %(scheme)s, codes[2], source, CASE WHEN source <> 'model' THEN codes[2] END,
           CASE source WHEN 'model' THEN 1 END
    FROM generated;

    INSERT INTO register_codechange (firm_id, scheme_id, code_id, previous_id, source,
                                     created_at)
    SELECT id, %(scheme)s, codes[2], CASE source WHEN 'coder' THEN codes[1] END, source, now()
    FROM generated;

    INSERT INTO scoring_suggestion (firm_id, scheme_id, version_id, firm_revision,
        evaluated_code_id, code_ids, probabilities, confidence, is_auto_codable, suspicion,
        flagged, anomaly, scored_at)
    SELECT id, %(scheme)s, 1, 1, codes[2], codes, '{0.6,0.2,0.1,0.05,0.02}', 0.4, false,
           CASE id %% 10 WHEN 0 THEN 0.5 + uniform / 2 ELSE uniform ^ 20 / 2 END, id %% 10 = 0,
           false, now()
    FROM generated;

    INSERT INTO review_case (firm_id, scheme_id, kind, suspicion, priority, size, code_id,
                             description_key, closed_at)
    SELECT id, %(scheme)s, CASE WHEN id %% 100 = 0 THEN 'anomaly' ELSE 'flag' END,
           0.5 + uniform / 2, uniform * (1 + log(1 + size)), size, codes[2],
           hashtextextended(description, 0), CASE source WHEN 'coder' THEN now() END
    FROM generated WHERE id %% 10 = 0 OR source = 'coder';

    INSERT INTO review_decision (case_id, kind, firm_id, scheme_id, outcome, code_id, reason,
        created_by_id, created_at, firm_revision, error_probability_at_decision, snapshot)
    SELECT id, kind, firm_id, scheme_id, 'kept', code_id, '', %(coder)s,
           now() - id * interval '1 minute', 1, 0.5, '{}'
    FROM review_case WHERE closed_at IS NOT NULL;

    INSERT INTO review_audit (firm_id, scheme_id, automatic_only, coder_count, source,
        is_auto_codable, answered_at, settled_at, is_code_correct, is_suggestion_correct, drawn_at)
    SELECT id, %(scheme)s, false, 1, source, false, now(), now(), uniform < 0.9, uniform < 0.8,
           now() - id / 500 %% 104 * interval '1 week'
    FROM generated WHERE id %% 500 = 2;

    INSERT INTO monitoring_weeklymetrics (scheme_id, start, client, versions, firm_count,
        uncoded_count, auto_coded_count, confidence, unknown_words, code_counts, figure_counts,
        drifting_figure, is_tested)
    SELECT %(scheme)s, date_trunc('week', now())::date - 7 * n, client, '{1}', 90, 40, 30,
           '{90,70,60}', '{90,9,2}', '{}', '{}', '', true
    FROM generate_series(1, 104) AS n, unnest(ARRAY['', 'portal']) AS client;
"""


class AdminSession:
    """A logged-in user's keep-alive connection to one register."""

    def __init__(self, port: int, cookies: dict[str, str]) -> None:
        self.port, self.cookies = port, cookies | {"csrftoken": _CSRF_TOKEN}
        self.connection = HTTPConnection("127.0.0.1", port, timeout=120)
        self.path, self.html = "", ""

    def request_page(self, path: str, form: dict[str, str] | None = None, **headers: str) -> None:
        """GET `path`, or POST `form` to it, and follow redirects."""
        headers["Cookie"] = "; ".join(map("=".join, self.cookies.items()))
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        self.connection.request("POST" if form else "GET", path, urlencode(form or {}), headers)
        response = self.connection.getresponse()
        self.path, self.html = path, response.read().decode()
        if response.status == 302:
            return self.request_page(response.headers["Location"], **headers)
        assert response.status == 200, (path, response.status)

    def accept_suggestion(self) -> None:
        """Submit the first suggestion, as the page's script does, and receive the next case."""
        pattern = r'name="(version_token|picked_code)" value="([^"]*)"(?:>| data-key="1")'
        form = dict(re.findall(pattern, self.html)) | {"csrfmiddlewaretoken": _CSRF_TOKEN}
        self.request_page(self.path, form, **_PARTIAL_HEADERS)


type Action = Callable[[AdminSession], None]


def _create_get(path: str, **headers: str) -> Action:
    return lambda session: session.request_page(path, **headers)


CODER_ACTIONS: dict[str, Action] = {
    "Home": _create_get("/admin/"),
    "Queue": _create_get("/admin/review/queue/"),
    "Queue of one kind and size": _create_get("/admin/review/queue/?kind=flag&size=100"),
    "Queue, searched": _create_get("/admin/review/queue/?q=ltd"),
    "Firm search, common word": _create_get("/admin/firms/?q=capital"),
    "Firm search, two common words": _create_get("/admin/firms/?q=trust+plc"),
    "Firm search, a word in 1% of names": _create_get("/admin/firms/?q=pensions"),
    "Firm search, common words that no name joins": _create_get("/admin/firms/?q=trust+capital"),
    "Firm search, common words that few names join": _create_get("/admin/firms/?q=capital+mutual"),
    "Firm search, rare word": _create_get("/admin/firms/?q=cucauio"),
    "Firm search, reference": _create_get("/admin/firms/?q=R777"),
    "Firms under a code": _create_get("/admin/firms/?code=01"),
    "A firm": _create_get("/admin/firms/777/"),
    "History": _create_get("/admin/history/"),
    "Code search": _create_get("/admin/codes/found/?q=life+insurance"),
    "A case's evidence": _create_get("/admin/firms/7/evidence/", **_PARTIAL_HEADERS),
    "Next case": _create_get("/admin/review/next/"),
    "Decision, and the case after it": AdminSession.accept_suggestion,
}
SUPERVISOR_ACTIONS = {
    "Audits": _create_get("/admin/audits/"),
    "Model versions": _create_get("/admin/models/"),
    "A model version": _create_get("/admin/models/1/"),
    "Monitoring": _create_get("/admin/monitoring/"),
    "Jobs": _create_get("/admin/jobs/job/"),
}
# These aggregate over all firms, so their latency grows with the register.
AGGREGATE_ACTIONS = {
    "Statistics": _create_get("/admin/totals/"),
    "Statistics: the file of flows": _create_get("/admin/totals/?download=flows"),
}


@contextmanager
def serve_register(firm_count: int) -> Iterator[list[AdminSession]]:
    """Serve a register of `firm_count` firms, and yield a coder's and a supervisor's session."""
    from django.contrib.auth.models import Group, User
    from django.test import Client

    from benchmarks.simulation_office import import_firms
    from finbins_web.core.sql import execute_sql
    from finbins_web.demo.synthetic import generate_register
    from finbins_web.local.installation import Installation
    from finbins_web.local.launcher import run_installation
    from finbins_web.local.supervision import create_web_service
    from finbins_web.register.schemes import select_scheme
    from finbins_web.review.search import index_names

    installation = Installation.create_ephemeral()
    with run_installation(installation) as supervisor:
        users = [User.objects.create_user(name, is_staff=True) for name in ("coder", "supervisor")]
        session_keys = []
        for user in users:
            user.groups.add(Group.objects.get(name=user.username))
            client = Client()
            client.force_login(user)
            session_keys += [cookie.value for cookie in client.cookies.values()]
        import_firms(
            generate_register(TRAINING_FIRM_COUNT, question_count=12).to_wide_table(),
            follow_up="train",
        )
        parameters = {
            "firm_count": firm_count,
            "training_firm_count": TRAINING_FIRM_COUNT,
            "coder": users[0].pk,
        }
        execute_sql(_POPULATE_SQL, parameters | {"scheme": select_scheme(name=None).pk})
        index_names(first_id=1, last_id=firm_count)
        execute_sql("VACUUM ANALYZE")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        supervisor.add(create_web_service("127.0.0.1", port))
        while socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.1)
        yield [AdminSession(port, {f"finbins-{installation.tag}": key}) for key in session_keys]


def measure_latencies(
    sessions: list[AdminSession], actions: dict[str, Action], round_count: int
) -> Iterator[list[str]]:
    """Yield each action's median latency in the small and the large register, and their ratio."""
    milliseconds = defaultdict(list)
    for _ in range(round_count):
        for name, action in actions.items():
            for session in sessions:
                seconds = measure_wall_time(partial(action, session))
                milliseconds[name, session].append(1000 * seconds)
    for name in actions:
        small, large = (statistics.median(milliseconds[name, session]) for session in sessions)
        yield [name, f"{small:,.1f} ms", f"{large:,.1f} ms", f"{large / small:.2f}"]


def measure_keypress_latency(session: AdminSession, chromium_path: str) -> float:
    """Return the median milliseconds from a keydown to the frame that shows the next case."""
    from playwright.sync_api import sync_playwright

    timing_script = """{
        window.latencies = [];
        let pressedAt;
        addEventListener("keydown", (event) => (pressedAt = event.timeStamp), true);
        const recordLatency = () => latencies.push(performance.now() - pressedAt);
        new MutationObserver(() => requestAnimationFrame(recordLatency))
            .observe(document.getElementById("workbench"), { childList: true });
    }"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page()
        url = f"http://127.0.0.1:{session.port}"
        page.context.add_cookies(
            [{"name": name, "value": value, "url": url} for name, value in session.cookies.items()]
        )
        page.goto(f"{url}/admin/review/next/")
        page.evaluate(timing_script)
        for _ in range(15):
            page.wait_for_selector("#workbench[data-ready]")
            page.keyboard.press("1")
        return statistics.median(page.evaluate("latencies"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed: the registers are synthetic")
    parser.add_argument("--quick", action="store_true", help="100,000 firms, not a million")
    firm_counts = (1000, 100_000 if parser.parse_args().quick else 1_000_000)
    os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
    os.environ["FINBINS_SECRET_KEY"] = os.urandom(32).hex()
    django.setup()
    logging.disable(logging.INFO)
    with ExitStack() as stack:
        registers = [stack.enter_context(serve_register(count)) for count in firm_counts]
        coders, supervisors = map(list, zip(*registers, strict=True))
        header = ["Page", *(f"{count:,} firms" for count in firm_counts)]
        for ratio_title, sessions, actions, round_count in [
            ("Ratio (target: 1.5 at most)", coders, CODER_ACTIONS, ROUND_COUNT),
            ("Ratio", supervisors, SUPERVISOR_ACTIONS, ROUND_COUNT),
            ("Ratio", supervisors, AGGREGATE_ACTIONS, SLOW_ROUND_COUNT),
        ]:
            print_table([*header, ratio_title], measure_latencies(sessions, actions, round_count))
        if chromium_path := shutil.which("chromium"):
            latency = measure_keypress_latency(coders[1], chromium_path)
            print(f"\nKey to next case, {firm_counts[1]:,} firms: {latency:.0f} ms (aim: 100 ms).")


if __name__ == "__main__":
    main()
