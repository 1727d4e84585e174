import polars as pl


def test_api_runs_publishes_and_uses_study(api, api_factory, filings, run_jobs):
    filings = filings.drop("drawn_from")
    assert api.post("/banks", {"filings": filings.to_dicts()})["study"] is None
    api.get("/banks/B00001", status=409)
    api.post("/bank-studies", {"years": "soon"}, status=422)
    job = api.post("/bank-studies", {"method": "consolidated", "k": 5}, status=202)
    run_jobs()
    study_id = api.get(f"/jobs/{job['id']}")["result"]["study"]
    reader = api_factory("reader", scopes=["read"])
    reader.post(f"/bank-studies/{study_id}/publish", status=403)
    api.post(f"/bank-studies/{study_id}/publish", status=202)
    assert reader.get("/bank-studies")["in_use"] == study_id
    assert len(reader.get(f"/bank-studies/{study_id}")["clusters"]) == 5
    rows = reader.get(f"/bank-studies/{study_id}/banks")["banks"]
    member = next(row for row in rows if row["status"] == "clustered")
    bank = reader.get(f"/banks/{member['bank_id']}")
    assert bank["path"][-1]["business_model"] == member["business_model"]
    assert len(bank["peers"]) == 5 and 0 <= bank["percentiles"]["equity"] <= 100

    copy = filings.filter(bank_id=member["bank_id"]).with_columns(bank_id=pl.lit("a/copy"))
    body = {"filings": copy.to_dicts()}
    [predicted] = reader.post("/bank-placements", body)["banks"]
    assert predicted["path"] == bank["path"]
    assert predicted["peers"][0]["bank_id"] == member["bank_id"]
    reader.get("/banks/a/copy", status=404)
    reader.post("/banks", body, status=403)
    assert api.post("/banks", body)["banks"] == [predicted]
    assert reader.get("/banks/a/copy")["status"] == "new"

    [merged] = reader.post("/bank-mergers", {"bank_ids": [member["bank_id"], "a/copy"]})["banks"]
    assert merged["path"][-1]["business_model"] == member["business_model"]
    reader.post("/bank-mergers", {"bank_ids": ["a/copy", "a/copy"]}, status=422)

    sparse = {"bank_id": 7, "year": 2024, "total_assets": 2.468, "equity": 1.234}
    [[step]] = [bank["path"] for bank in api.post("/banks", {"filings": [sparse]})["banks"]]
    assert step["cluster"] is None and "net_loans" in step["missing"]
    assert step["variables"]["equity"] == 0.5


def test_submit_filings_rejects_whole_request_for_one_invalid_filing(api):
    valid = {"bank_id": "A", "year": 2024, "total_assets": 1}
    changes = ({"bank_id": ""}, {"loans": 1}, {"total_assets": 2}, {"bank_id": "B", "name": "\0"})
    for change in changes:
        problem = api.post("/banks", {"filings": [valid, valid | change]}, status=422)
        assert "filings." in problem["detail"]
    api.get("/banks/A", status=404)
