"""Scoring through a stand-in for vLLM's /pooling route, which runs the stock model on the ids that it is sent."""

import pickle

import pytest

from prmtrain import PRM, InputError, read_traces
from prmtrain.runtime import http
from tests.support import runs, tiny


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0.001)


@pytest.mark.parametrize("settings", [(), ("prm.head=scalar",), ("data.neutral=class",)])
def test_served_scores_are_the_local_ones(serve, trained, rows_file, settings, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret\r")
    folder, traces = trained(*settings), read_traces(rows_file) * 3
    served, local = PRM.from_pretrained(folder, server=serve(folder)), PRM.from_pretrained(folder, device="cpu")
    for got, expected in zip(served.score_traces(traces), local.score_traces(traces), strict=True):
        assert got.step_scores == pytest.approx(expected.step_scores, abs=1e-5)
    assert serve.server.keys == ["Bearer secret"] * 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: (500, "out of memory"), "in 4 tries: status 500 out of memory"),
        (lambda _: (200, "<html>"), "not JSON"),
        (lambda items: (200, [item | {"data": [[0.3, 0.7]] * len(item["data"])} for item in items]), "probabilities"),
        (lambda items: (200, items[1:]), "one table for each trace"),
        (lambda items: (200, [item | {"data": item["data"][-1:]} for item in items]), "pooling_type"),
        (lambda items: (200, [item | {"data": [[None, 0]] * len(item["data"])} for item in items]), "not finite"),
    ],
)
def test_a_failed_request_is_an_error(cli, serve, trained, rows_file, tmp_path, spoil, message):
    result = cli(
        "score", rows_file, "--model", trained(), "--server", serve(trained(), spoil), "--output", tmp_path / "out"
    )
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.err


def test_no_message_shows_a_secret(serve, trained, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "do-not-show")
    address = serve(trained(), lambda _: (401, "wrong key do-not-show"))
    with pytest.raises(ConnectionError, match=r"wrong key \[key\]\. Set VLLM_API_KEY"):
        PRM.from_pretrained(trained(), server=address).score(*runs.SOLUTION)
    with pytest.raises(InputError, match="no password") as raised:
        PRM.from_pretrained(trained(), server=address.replace("//", "//me:do-not-show@"))
    assert "do-not-show" not in str(raised.value)


def test_a_passing_failure_is_retried(serve, trained):
    statuses = iter([503, 429, 200])
    prm = PRM.from_pretrained(trained(), server=serve(trained(), lambda items: (next(statuses), items)))
    assert prm.score(*runs.SOLUTION).step_scores
    assert len(serve.server.keys) == 3


def test_the_scorer_is_pickled_without_its_key(serve, trained, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "do-not-store")
    prm = PRM.from_pretrained(trained(), server=serve(trained()))
    expected = prm.score(*runs.SOLUTION).step_scores
    pickled = pickle.dumps(prm.scorer)
    assert b"do-not-store" not in pickled
    assert PRM(pickle.loads(pickled)).score(*runs.SOLUTION).step_scores == expected
    assert serve.server.keys == ["Bearer do-not-store"] * 2


def test_eval_through_a_server(evaluate, serve, trained):
    served = evaluate(tiny.branching_rows(), "--model", trained(), "--server", serve(trained()) + "/v1/")
    assert served.json["y_pred_step_level"] == pytest.approx(
        evaluate(tiny.branching_rows(), "--model", trained()).json["y_pred_step_level"], abs=1e-5
    )


def test_a_server_that_has_stopped_and_a_head_that_none_serves(serve, trained):
    address = serve(trained())
    with pytest.raises(InputError, match="prmtrain export"):
        PRM.from_pretrained(trained("prm.head=label_token"), server=address)
    serve.server.shutdown()
    serve.server.server_close()
    with pytest.raises(ConnectionError, match="pooling gave no usable reply"):
        PRM.from_pretrained(trained(), server=address).score(*runs.SOLUTION)
