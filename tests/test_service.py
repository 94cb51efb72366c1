import json

import pytest
from fastapi.testclient import TestClient
from helpers import COOPERATIVE, NARROW, gemmpick_command

from gemmpick.api import load_selector
from gemmpick.gemm.request import REQUEST_FIELDS
from gemmpick.serve.app import MAX_BODY_BYTES, create_app

SQUARE = {"M": 4096, "N": 4096, "K": 4096}


@pytest.fixture(scope="module")
def client():
    with TestClient(create_app(load_selector())) as opened:
        yield opened


def test_select_has_the_documented_shape(client):
    answer = client.post("/select", json=SQUARE | {"dtype": "bf16"}).json()
    assert list(answer) == ["problem", "best", "alternatives", "predicted_cublas_us", "warnings", "model"]
    assert list(answer["best"]) == ["name", "config", "predicted_us", "source"]
    assert answer["best"]["config"]["backend"] == "cutlass"
    assert client.post("/select", json=answer["problem"]).json() == answer
    assert client.get("/healthz").json() == {"status": "ok", "model": answer["model"]}


@pytest.mark.parametrize("route", ["select", "explain", "rank"])
def test_the_shell_prints_the_same_json(client, tmp_path, route):
    extra = {"candidates": [NARROW, COOPERATIVE, {}]} if route == "rank" else {}
    (tmp_path / "candidates.json").write_text(json.dumps(extra.get("candidates")))
    options = ["--candidates", tmp_path / "candidates.json"] if extra else []
    printed = gemmpick_command(route, 4096, 4096, 4096, "--dtype", "half", "--top-k", 2, "--json", *options)
    assert (
        json.loads(printed)
        == client.post(f"/{route}", json=SQUARE | {"dtype": "half", "top_k": 2} | extra).json()
    )


@pytest.mark.parametrize("route", ["/select", "/source", "/rank", "/explain"])
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("M", 0, "from 1"),
        ("N", -8, "from 1"),
        ("K", 8.5, "whole number"),
        ("M", 2**31, "2147483647"),
        ("N", 50257, "50264"),
        ("dtype", "int4", "one of"),
        ("epilogue", "bias", "not supported yet"),
        ("colour", "red", "unknown field"),
    ],
)
def test_bad_input_gets_422_with_the_field_and_the_cause(client, route, field, value, cause):
    response = client.post(
        route, json=SQUARE | ({"candidates": []} if route == "/rank" else {}) | {field: value}
    )
    (fault,) = response.json()["detail"]
    assert (response.status_code, fault["loc"]) == (422, ["body", field])
    assert cause in fault["msg"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"M": NaN}', b'{"\\ud800": 1}'], ids=len
)
def test_odd_bodies_get_422(client, body):
    assert client.post("/select", content=body).status_code == 422


def test_a_batch_answers_in_order_and_a_bad_entry_gets_its_own_error(client):
    problems = [SQUARE, SQUARE | {"N": 50257}, 7, SQUARE | {"M": 1}]
    first, odd, number, last = client.post("/select/batch", json={"problems": problems}).json()["results"]
    assert [first, last] == [client.post("/select", json=problems[i]).json() for i in (0, 3)]
    assert (odd["error"]["loc"], number["error"]["loc"]) == (
        ["body", "problems", 1, "N"],
        ["body", "problems", 2],
    )
    assert client.post("/select/batch", json={"problems": []}).json() == {"results": []}
    assert client.post("/select/batch", json=SQUARE).status_code == 422


def test_source_is_what_emit_writes(client, tmp_path):
    gemmpick_command("emit", 4096, 4096, 4096, "--out", tmp_path / "kernel.cu")
    assert client.post("/source", json=SQUARE).json()["source"] == (tmp_path / "kernel.cu").read_text()


def test_limits(client):
    assert "limit is 1000" in client.post("/select/batch", json={"problems": [SQUARE] * 1001}).text
    assert client.post("/select", content=bytes(MAX_BODY_BYTES + 1)).status_code == 413
    assert client.post("/select", content=(bytes(100_000) for _ in range(41))).status_code == 413
    assert "limit is 10000" in client.post("/rank", json=SQUARE | {"candidates": [{}] * 10_001}).text
    assert client.post("/rank", json=SQUARE).json()["detail"][0]["loc"] == ["body", "candidates"]


def test_openapi_lists_every_field_and_its_examples_work(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {"/select", "/select/batch", "/source", "/rank", "/explain", "/healthz"}
    for route in ("/select", "/source", "/rank", "/explain"):
        body = paths[route]["post"]["requestBody"]["content"]["application/json"]
        assert set(body["schema"]["properties"]) - {"candidates"} == set(REQUEST_FIELDS)
        answer = paths[route]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        assert list(client.post(route, json=body["example"]).json()) == answer["required"]
    assert client.get("/docs").status_code == 200
