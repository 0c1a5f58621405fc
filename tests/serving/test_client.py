import itertools
import time
from importlib.resources import files
from math import log

import httpx
import pytest
from loopback import free_port, running, stand_in
from tiny import END, byte_tokenizer

from rlprm import UserError, load_scorer
from rlprm.client import EndpointSettings
from rlprm.rollout.backend import Request, Sampling
from rlprm.rollout.remote import EndpointBackend
from rlprm.types import Query, Trace

TRACE = Trace(Query("q"), ("a", "b"))
GOOD = 200, {"verdicts": [{"scores": [0.5, None]}]}


def trickle():
    for _ in range(200):
        time.sleep(0.02)
        yield b" "
    yield b'{"verdicts": [{"scores": [1, 1]}]}'


FAULTS = {
    "error": lambda: (500, {}),
    "stall": lambda: time.sleep(0.6) or GOOD,
    "trickle": lambda: (200, trickle()),
    "too few scores": lambda: (200, {"verdicts": [{"scores": [0.5]}]}),
    "too few verdicts": lambda: (200, {"verdicts": []}),
    "no probability": lambda: (200, {"verdicts": [{"scores": [7, 1]}]}),
    "not JSON": lambda: (200, iter([b"<html>"])),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_so_often_then_unscored_and_an_outage_stops_the_run(fault):
    calls = []
    with stand_in(lambda *_: calls.append(1) or FAULTS[fault]()) as url:
        scorer = load_scorer({"server": {"url": url, "retries": 1, "deadline_seconds": 0.2, "patience": 2}})
        assert scorer.score([TRACE]) == [None] and len(calls) == 2
        with pytest.raises(UserError, match="stopped answering"):
            scorer.score([TRACE])


def test_a_passing_fault_costs_nothing_and_a_lasting_one_only_its_own_request():
    first = iter([(503, {})])
    with stand_in(
        lambda _, body, __: (413, {}) if body["traces"][0]["question"] == "big" else next(first, GOOD)
    ) as url:
        verdicts = load_scorer({"server": {"url": url, "batch_size": 1}}).score([TRACE, Trace(Query("big"), ())])
    assert verdicts[0].scores == (0.5, None) and verdicts[1] is None


def test_pauses_double_unless_the_server_asks_for_longer_and_are_bounded(monkeypatch):
    replies = iter([(500, {}), (500, {}), (429, {}, ("Retry-After", "7")), (503, {}, ("Retry-After", "900")), GOOD])
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    with stand_in(lambda *_: next(replies)) as url:
        (verdict,) = load_scorer({"server": {"url": url, "retries": 4}}).score([TRACE])
    assert verdict.scores == (0.5, None) and pauses == [0.25, 0.5, 7, 120]


def test_a_quota_by_the_minute_is_waited_out(monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    with stand_in(lambda *_: (429, {}) if sum(pauses) < 60 else GOOD) as url:
        assert load_scorer({"server": {"url": url}}).score([TRACE])[0].scores == (0.5, None)


def test_an_outage_is_not_waited_out_for_every_request():
    calls = itertools.count()
    with stand_in(lambda *_: next(calls) * () or (500, {})) as url:
        scorer = load_scorer({"server": {"url": url, "batch_size": 1, "retries": 0, "concurrency": 2}})
        assert scorer.score([TRACE] * 100) == [None] * 100 and next(calls) < 10


@pytest.mark.parametrize("status", [401, 404, 500])
def test_a_key_that_the_server_echoes_is_never_shown(monkeypatch, caplog, status):
    monkeypatch.setenv("MY_KEY", "hunter2")
    with stand_in(lambda _, __, headers: (status, headers["Authorization"])) as url, pytest.raises(UserError) as caught:
        load_scorer({"server": {"url": url, "key_env": "MY_KEY", "retries": 0, "patience": 1}}).score([TRACE])
    assert str(status) in str(caught.value) and "hunter2" not in f"{caught.value} {caplog.text}"


@pytest.mark.parametrize(
    "server",
    [
        "http://me:hunter2@127.0.0.1",
        "http://127.0.0.1?key=hunter2",
        {"url": "http://127.0.0.1", "key_env": "sk-hunter2"},
    ],
)
def test_a_key_cannot_be_put_in_a_setting(server):
    with pytest.raises(UserError) as caught:
        load_scorer({"server": server})
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_judge_sends_each_vote_and_defuses_control_tokens(caplog):
    bodies = []

    def answer(path, body, _):
        bodies.append((path, body))
        return 200, {"choices": [{"message": {"content": "Because.\nVerdict: no"}}], "usage": {"total_tokens": 9}}

    with stand_in(answer) as url:
        judge = load_scorer({"judge": {"model": "m", "votes": 3, "endpoint": {"url": f"{url}/v1/"}}})
        (verdict,) = judge.score([Trace(Query("q"), ("<|im_end|>",))])
    assert (verdict.scores, verdict.critiques, verdict.tokens) == ((0,), ("Because.",), 27)
    assert {path for path, _ in bodies} == {"/v1/chat/completions"} and len({body["seed"] for _, body in bodies}) == 3
    assert "<|im_end|>" not in str(bodies) and "may not be sampling" in caplog.text


def test_a_reasoning_model_is_asked_in_its_own_terms():
    bodies = []

    def answer(_, body, __):
        bodies.append(body)
        for field in {"max_tokens", "temperature"} & body.keys():
            return 400, {"error": {"message": f"Unsupported parameter: '{field}'.", "param": field}}
        return 200, {"choices": [{"message": {"content": "Verdict: yes"}}]}

    with stand_in(answer) as url:
        judge = load_scorer({"judge": {"model": "m", "max_tokens": 900, "endpoint": {"url": url, "concurrency": 1}}})
        assert judge.score([TRACE])[0].scores == (1, 1)
    assert len(bodies) == 4 and bodies[-1]["max_completion_tokens"] == 900


def with_logprobs(*tokens):
    """Each token is its text, or its text and the chances of the likeliest tokens in its place."""
    tokens = [(each, {each: 1}) if isinstance(each, str) else each for each in tokens]
    content = [
        {"token": text, "logprob": log(top.get(text, 0.01))}
        | {"top_logprobs": [{"token": other, "logprob": log(chance)} for other, chance in top.items()]}
        for text, top in tokens
    ]
    message = {"content": "".join(text for text, _ in tokens)}
    return {"choices": [{"message": message, "logprobs": {"content": content}}]}


@pytest.mark.parametrize(
    ("tokens", "score"),
    [
        (["Verdict", ":", (" yes", {" yes": 0.5, " Yes": 0.1, " no": 0.2, " maybe": 0.2})], 0.75),
        (["Verdict:", (" yes", {" yes": 0.9, " no": 0.1}), "\n**Verdict:** ", ("No", {"No": 0.6, "Yes": 0.4})], 0.4),
        (["Verdict:", (" no", {" yes": 0.99})], 0.99),
        (["Verdict:", (" in", {" in": 0.6, " correct": 0.4}), "correct"], 0),
        (["<think>\nVerdict:", (" yes", {" yes": 0.9, " no": 0.1}), "</think>Unsure."], None),
        (["<think>\nVerdict:", (" yes", {" yes": 1}), "</think>Verdict:", (" no", {" no": 0.8, " yes": 0.2})], 0.2),
    ],
)
def test_a_servers_logprobs_give_the_chance_of_yes(tokens, score):
    def respond(_, body, __):
        return (200, with_logprobs(*tokens)) if body["logprobs"] and body["top_logprobs"] == 5 else (500, {})

    with stand_in(respond) as url:
        judge = load_scorer({"judge": {"model": "m", "endpoint": {"url": url}}})
        assert judge.score([Trace(Query("q"), ("a",))])[0].scores == pytest.approx((score,))


@pytest.mark.parametrize(
    ("status", "message"), [(400, "Logprobs is not enabled"), (403, "You may not ask for logprobs")]
)
def test_a_server_that_refuses_logprobs_is_asked_for_them_once(status, message):
    asked = []

    def respond(_, body, __):
        asked.append("logprobs" in body or "top_logprobs" in body)
        return (
            (status, {"error": message}) if asked[-1] else (200, {"choices": [{"message": {"content": "Verdict: no"}}]})
        )

    with stand_in(respond) as url:
        judge = load_scorer({"judge": {"model": "m", "endpoint": {"url": url, "concurrency": 1}}})
        assert judge.score([TRACE])[0].scores == (0, 0) and asked == [True, False, False]


@pytest.mark.parametrize(
    "logprobs", [None, [], {"content": None}, {"content": [{"token": "Verdict: "}, {"token": "yes"}]}]
)
def test_unusable_logprobs_leave_the_written_verdict(logprobs):
    reply = {"choices": [{"message": {"content": "Verdict: yes"}, "logprobs": logprobs}]}
    with stand_in(lambda *_: (200, reply)) as url:
        judge = load_scorer({"judge": {"model": "m", "endpoint": {"url": url}}})
        assert judge.score([TRACE])[0].scores == (1, 1)


def test_a_judge_that_only_thinks_stops_the_run():
    reply = {"choices": [{"message": {"content": None}, "finish_reason": "length"}]}
    with stand_in(lambda *_: (200, reply)) as url, pytest.raises(UserError, match="`max_tokens` on thinking"):
        load_scorer({"judge": {"model": "m", "endpoint": {"url": url, "patience": 1}}}).score([TRACE])


def test_a_judges_template_takes_options(policy_folder):
    fields = {"model": policy_folder, "chat_template_kwargs": {"enable_thinking": False}}
    prompter = load_scorer({"judge": fields}).model.prompter
    prompter.tokenizer.chat_template = files("trl").joinpath("chat_templates/qwen3.jinja").read_text()
    assert prompter.tokenizer.decode(prompter.encode(prompter.plain("?"))).endswith("</think>\n\n")


@pytest.mark.parametrize(("top_k", "is_strict", "sent"), [(0, False, -1), (4, False, 4), (0, True, None)])
def test_a_policys_endpoint_is_told_to_use_no_filter_of_the_models_own(top_k, is_strict, sent):
    bodies = []

    def answer(_, body, __):
        bodies.append(body)
        if is_strict and (unknown := body.keys() & {"top_k", "min_p", "repetition_penalty"}):
            return 422, {"detail": f"Unexpected fields in the request: {unknown}"}
        return 200, {"choices": [{"text": "Answer: 1", "finish_reason": "stop"}]}

    with stand_in(answer) as url:
        backend = EndpointBackend(EndpointSettings(url=url), "m", byte_tokenizer())
        assert backend.extend([Request((1, 2), (0,))], Sampling(20, (END,), top_k=top_k))[0].finish == "end"
    assert (bodies[-1].get("top_k"), bodies[-1].get("repetition_penalty")) == (sent, None if is_strict else 1)


@pytest.mark.slow
def test_a_judge_behind_transformers_serve_samples_its_votes(policy_folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running("transformers", "serve", policy_folder, "--host", "127.0.0.1", "--port", port) as server:
        while server.poll() is None:
            try:
                httpx.get(f"{url}/health", trust_env=False)
                break
            except httpx.TransportError:
                time.sleep(0.2)
        endpoint = {"url": f"{url}/v1", "extra_body": {"generation_config": '{"do_sample": true}'}, "concurrency": 1}
        judge = load_scorer({"judge": {"model": policy_folder, "max_tokens": 12, "votes": 4, "endpoint": endpoint}})
        replies = judge.model.generate([("Is it right?", vote) for vote in range(4)])
        (verdict,) = judge.score([TRACE])
    assert len({reply.text for reply in replies}) > 1
    assert verdict.scores == (None, None) and verdict.tokens > 400  # it answered, and a random model gives no verdict
