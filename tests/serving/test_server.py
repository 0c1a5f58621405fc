import asyncio
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from loopback import running

from rlprm import UserError, load_scorer
from rlprm.serving import Batcher
from rlprm.trainers.supervised.prm import ClassifierTraining, untrained_prm
from rlprm.types import Passage, Query, Trace, Verdict

TRACES = [Trace(Query("Equity?", "Cash | 7", {"A": "x"}), (f"Equity = {n}", "利益")) for n in range(5)]


@pytest.fixture(scope="module")
def served(encoder_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prm")
    untrained_prm([Passage("e", "Equity is what is left.")], ClassifierTraining(backbone=encoder_folder)).save(folder)
    flags = "--port 0 --limits.max_bytes 2000 --limits.max_traces 5 --limits.max_steps 3 --placement.precision float32"
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"RLPRM_TOKEN": "sesame"}}
    with running("rlprm", "prm", "serve", folder, *flags.split(), **options) as server:
        yield server.stdout.readline().split()[-1], folder


def test_the_client_gets_what_the_prm_itself_says(served, monkeypatch):
    url, folder = served
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(UserError, match="refused access"):
        load_scorer(url).score(TRACES)
    monkeypatch.setenv("RLPRM_TOKEN", "sesame")
    own = load_scorer(folder, placement={"precision": "float32"}).score(TRACES)
    for found, expected in zip(load_scorer(url).score(TRACES), own, strict=True):
        assert found.scores == pytest.approx(expected.scores, abs=1e-5) and found.evidence == expected.evidence


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ({"traces": []}, {}, 200),
        ({"traces": []}, {"Authorization": "Bearer sesam"}, 401),
        ({"traces": []}, {"Content-Type": "text/plain"}, 415),
        ({"traces": [{"question": "q"}]}, {}, 422),
        ({"traces": [{"question": "q", "steps": ["a"] * 4}]}, {}, 413),
        ({"traces": [{"question": "q", "steps": []}] * 6}, {}, 413),
        ({"traces": [{"question": "q" * 2000, "steps": []}]}, {}, 413),
    ],
)
def test_limits(served, body, headers, status):
    headers = {"Authorization": "Bearer sesame"} | headers
    assert httpx.post(f"{served[0]}/score", json=body, headers=headers, trust_env=False).status_code == status


def test_it_rewards_a_run_and_its_token_is_saved_nowhere(served, recipe, rlprm, monkeypatch):
    monkeypatch.setenv("RLPRM_TOKEN", "sesame")
    reward = f"[{{name: served, prm: {{server: {{url: '{served[0]}', key_env: RLPRM_TOKEN, batch_size: 2}}}}}}]"
    flags = "--output_dir out --trainer.report_to wandb --trainer.max_completion_length 9 --warm_start null"
    printed = rlprm("train", recipe, "--rewards", reward, *flags.split())
    assert "rewards/served/mean" in Path("out/metrics.jsonl").read_text() and "sesame" not in printed.out + printed.err
    assert not [file for file in Path("out").rglob("*") if file.is_file() and b"sesame" in file.read_bytes()]


def test_waiting_requests_share_a_batch_and_one_that_fails_spares_the_others():
    batches = []

    def score(traces):
        batches.append(len(traces))
        return [Verdict((1 / trace,)) for trace in traces]

    async def ask():
        batcher = Batcher(score, size=3)
        return await asyncio.gather(*map(batcher.submit, ([1], [2, 4], [5], [0])), return_exceptions=True)

    *answered, failed = asyncio.run(ask())
    assert [[verdict.scores[0] for verdict in own] for own in answered] == [[1], [0.5, 0.25], [0.2]]
    assert isinstance(failed, ZeroDivisionError) and batches == [3, 2, 1, 1]
