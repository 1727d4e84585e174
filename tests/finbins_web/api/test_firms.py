from urllib.parse import quote

import pytest

from finbins_web.api import schemas
from finbins_web.api.models import Backlog
from finbins_web.jobs.models import Job
from finbins_web.register.models import CodeChange, Feature, Firm, SurveyReturn

BANK = {
    "firm_id": "001",
    "name": "Harbour Bank",
    "description": "Takes deposits",
    "code": "64.19/1",
    "period": "2024Q1",
    "categories": {"Region": "Wales"},
    "figures": {"Loans": 1.234, "Deposits": "1,200", "employees": 12},
}


def test_submit_stores_firm_before_any_model_exists(api):
    [result] = api.submit_firms(BANK)
    assert (result["status"], result["code"], result["suggestions"]) == ("pending", "64191", [])
    firm = api.get("/firms/001")
    assert set(firm) == set(schemas.FirmOut.model_fields)
    assert (firm["name"], firm["size"], firm["period"]) == ("Harbour Bank", 12, "2024-03-31")
    [stored] = api.get("/firms/001/returns")["returns"]
    assert stored["figures"] == {"Loans": 1.234, "Deposits": 1200}
    [change] = api.get("/firms/001/history")["history"]
    assert (change["code"], change["source"], change["reason"]) == (
        "64191",
        "source",
        "Sent by surveys",
    )
    assert Firm.objects.get().client == "surveys"
    assert not Backlog.objects.exists()


def test_partial_update_keeps_omitted_fields(api):
    api.submit_firms(BANK)
    api.submit_firms({"firm_id": "001", "name": None, "figures": {"LOANS": 5, "Deposits": None}})
    api.send_request("PATCH", "/firms/001", {"description": "Lends", "categories": {"Form": 2.0}})
    firm = api.get("/firms/001")
    assert (firm["name"], firm["description"], firm["code"]) == ("Harbour Bank", "Lends", "64191")
    assert firm["categories"] == {"Region": "Wales", "Form": "2"}
    [stored] = api.get("/firms/001/returns")["returns"]
    assert stored["figures"] == {"Loans": 5, "Deposits": 1200}


def test_patch_adds_no_firm_and_names_invalid_field(api):
    api.submit_firms(BANK)
    api.send_request("PATCH", "/firms/002", {"name": "Other"}, status=404)
    api.send_request("PATCH", "/firms/001", {"firm_id": "002"}, status=422)
    problem = api.send_request("PATCH", "/firms/001", {"code": "64999999"}, status=422)
    assert problem["errors"][0]["field"] == "code"


def test_invalid_items_get_own_errors_and_valid_items_are_stored(api):
    invalid_items = [
        ({"name": "No id"}, "firm_id: a value is required"),
        ({"firm_id": "a", "code": "43990"}, "is not a code"),
        ({"firm_id": "b", "period": "soon"}, "is not a period"),
        ({"firm_id": "c", "figures": {"Stray": "12,5O0"}}, "is not a number"),
        ({"firm_id": "d", "figures": {"Loans": float("inf")}}, "is not a number"),
        ({"firm_id": "e", "figures": {"Loans": 10**400}}, "is not a number"),
        ({"firm_id": "f", "figures": {"Loans": 1, "loans": 2}}, "given twice"),
        ({"firm_id": "g", "figures": [1]}, "give an object"),
        ({"firm_id": "h", "name": "A\0B"}, "NUL"),
        ({"firm_id": "i\ud800"}, "surrogate"),
        ({"firm_id": "j", "categories": {"\udc00": "x"}}, "not text"),
        ({"firm_id": True}, "not true or false"),
        ({"firm_id": "k", "categories": {"Region": {"deep": [[]]}}}, "not a list or an object"),
        ({"firm_id": "l", "descripton": "A slip"}, "descripton: it is not one of"),
        ({"firm_id": "m", "description": "x" * 20_001}, "The limit is 20,000"),
        ({"firm_id": "n", "name": "One"}, "disagrees"),
        ({"firm_id": "n", "name": "Another"}, "disagrees"),
        ({"firm_id": 1e22}, "lost digits"),
        ("firm", "A firm is a JSON object"),
    ]
    first, *rejected, last = api.submit_firms(
        BANK, *(firm for firm, _ in invalid_items), {"firm_id": "z"}
    )
    for result, (_, cause) in zip(rejected, invalid_items, strict=True):
        assert cause in schemas.RejectedItemOut(**result).error.detail
    assert (first["firm_id"], last["firm_id"]) == ("001", "z")
    assert sorted(Firm.objects.values_list("reference", flat=True)) == ["001", "z"]
    assert not Feature.objects.filter(name="Stray").exists()


def test_submit_accepts_empty_or_wholly_invalid_batch(api):
    assert api.submit_firms() == []
    assert [result["status"] for result in api.submit_firms({}, 5)] == ["error", "error"]


def test_submit_accepts_numbers_as_ids_codes_and_periods(api):
    results = api.submit_firms(
        {"firm_id": 123456789012345678901234567890, "code": 64191, "period": 201903},
        {"firm_id": 7.0, "code": 1110, "name": float("nan"), "figures": {"Loans": float("nan")}},
    )
    assert [(result["firm_id"], result["code"], result["name"]) for result in results] == [
        ("123456789012345678901234567890", "64191", None),
        ("7", "01110", None),
    ]
    assert not SurveyReturn.objects.exists()


def test_submit_rejects_numeric_code_with_ambiguous_leading_zero(api):
    number, text = api.submit_firms(
        {"firm_id": "a", "code": 1610}, {"firm_id": "b", "code": "16.10"}
    )
    assert "01610" in number["error"]["detail"] and "16100" in number["error"]["detail"]
    assert text["code"] == "16100"


def test_duplicate_item_gets_its_result_twice(api):
    results = api.submit_firms({"firm_id": "b"}, {"firm_id": "a"}, {"firm_id": " b "})
    assert [result["firm_id"] for result in results] == ["b", "a", "b"]


def test_null_value_is_neither_duplicate_name_nor_size(api):
    api.submit_firms(
        {"firm_id": "a", "size": None, "figures": {"employees": 3, "Q1": 1, "q1": None}}
    )
    assert api.get("/firms/a")["size"] == 3
    assert api.get("/firms/a/returns")["returns"][0]["figures"] == {"Q1": 1}


def test_feature_names_are_mapped_like_file_headers(api):
    [result] = api.submit_firms(
        {"firm_id": "a", "figures": {"employees": 3, "Size": 5}, "categories": {"CurrentSIC": "6"}}
    )
    assert result["unknown_categories"] == ["CurrentSIC"]
    assert list(Feature.objects.values_list("name", flat=True)) == ["employees"]
    assert Firm.objects.get().size == 5


@pytest.mark.parametrize("firm_id", ["GB/12/3", "A B?#%", "/é/", "x/history"])
def test_firm_id_in_path_may_contain_any_character(api, firm_id):
    api.submit_firms({"firm_id": firm_id, "code": "64191"})
    assert api.get(f"/firms/{quote(firm_id, safe='')}")["firm_id"] == firm_id
    assert len(api.get(f"/firms/{quote(firm_id)}/history")["history"]) == 1


def test_list_firms_paginates_by_id(api):
    api.submit_firms(*({"firm_id": firm_id} for firm_id in "cab"))
    first = api.get("/firms?limit=2")
    second = api.get(f"/firms?limit=2&after={first['next']}")
    assert [firm["firm_id"] for firm in first["firms"] + second["firms"]] == ["a", "b", "c"]
    assert second["next"] is None


def test_retry_creates_no_duplicate(api):
    assert api.submit_firms(BANK) == api.submit_firms(BANK)
    assert [model.objects.count() for model in (Firm, SurveyReturn, CodeChange)] == [1, 1, 1]


def test_late_retry_with_idempotency_key_keeps_later_update(api, api_factory):
    key = {"Idempotency-Key": "first"}
    api.submit_firms(BANK, headers=key)
    api.submit_firms({"firm_id": "001", "code": "64192"})
    [result] = api.submit_firms(BANK, headers=key)
    assert result["code"] == "64192"
    problem = api.post("/firms", {"firms": []}, headers=key, status=422)
    assert "another request" in problem["detail"]
    assert api_factory("another client").submit_firms(headers=key) == []


def test_submit_returns_requires_known_firm_and_valid_period(api):
    api.submit_firms(BANK)
    valid = {"firm_id": "001", "period": 2023, "form_type": 21, "figures": {"loans": 7}}
    returns = [
        valid,
        valid | {"firm_id": "002"},
        valid | {"period": "n/a"},
        valid | {"period": 2021, "figures": {}},
        valid | {"period": 2022, "code": "64192"},
    ]
    accepted, *rejected = api.post("/returns", {"returns": returns})["results"]
    assert accepted["code"] == "64191"
    assert [result["error"]["errors"][0]["field"] for result in rejected] == [
        "firm_id",
        "period",
        "figures",
        "code",
    ]
    earlier, _ = api.get("/firms/001/returns")["returns"]
    assert (earlier["period"], earlier["form_type"]) == ("2023-12-31", "21")
    assert earlier["figures"] == {"Loans": 7}


def test_large_load_is_stored_at_once_and_scored_by_one_job(api, api_factory, run_jobs):
    writer = api_factory("loader", scopes=["write"])
    firms = [{"firm_id": f"F{index}"} for index in range(1001, 0, -1)] + [{"name": "No id"}]
    job = writer.post("/firms", {"firms": firms}, status=202)
    assert writer.response["Location"] == job["url"]
    assert (job["sent"], job["errors"], Firm.objects.count()) == (1002, 1, 1001)
    assert writer.post("/firms", {"firms": firms}, status=202)["id"] == job["id"]
    run_jobs()
    assert writer.get(f"/jobs/{job['id']}")["status"] == "done"
    assert Job.objects.count() == 1 and not Backlog.objects.exists()
    page = writer.get(f"/jobs/{job['id']}/results?page=2")
    assert [(result["firm_id"], result["status"]) for result in page["results"]] == [
        ("F1", "pending"),
        (None, "error"),
    ]
    api.get(f"/jobs/{job['id']}/results?page=3", status=404)
    api_factory("other client", scopes=["write"]).get(f"/jobs/{job['id']}/results", status=404)


def test_codes_are_searched_and_read_in_any_notation(api):
    matches = api.get("/codes?q=64 building")
    assert [code["code"] for code in matches["codes"]] == ["64192"]
    assert api.get("/codes/64.19/1")["title"] == "Banks"
    assert [code["code"] for code in api.get("/codes/6419")["children"]] == ["64191", "64192"]
    assert "is not a code" in api.get("/codes/43990", status=404)["detail"]


def test_jobs_are_started_cancelled_and_resumed(api, run_jobs):
    assert api.post("/jobs", {"kind": "rest"}, status=422)["errors"][0]["field"] == "kind"
    job = api.post("/jobs", {"kind": "score"}, status=202)
    assert api.post(f"/jobs/{job['id']}/cancel")["status"] == "cancelled"
    assert api.post(f"/jobs/{job['id']}/resume")["status"] == "waiting"
    run_jobs()
    assert [result["status"] for result in api.get("/jobs")["jobs"]] == ["done"]
    api.post(f"/jobs/{job['id']}/resume", status=422)
