import json
from pathlib import Path

import pytest
from launching import accelerate_launch, contents, log, summary, under
from loopback import stand_in

import rlprm as package
from rlprm.files.text import BUNDLED
from rlprm.files.yaml import dump_yaml
from rlprm.metrics.estimates import pass_at
from rlprm.runs.folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
KNOWLEDGE = "data/finance/knowledge.jsonl"


@pytest.fixture
def search(recipe, encoder_folder):
    scorer = {"knowledge": KNOWLEDGE, "agent": {}, "training": {"backbone": encoder_folder, "traces": 16}}
    fields = {"extends": str(recipe), "search": {"n": 4, "threshold": 0.5, "scorer": scorer}}
    Path("search.yaml").write_text(dump_yaml(fields))
    return "search.yaml"


def test_a_search_streams_its_answers_and_goes_on_after_an_interruption(search, rlprm):
    printed = rlprm("search", search, "--output_dir", "out", "--search.curve", "[1, 2]").out
    found, whole = summary("out"), log("out", "answers")
    methods = ["greedy", "majority", "best_of_n", "weighted_vote", "reject", "agent"]
    assert all(0 <= found[method]["accuracy"] <= 1 and method in printed for method in methods)
    assert found["majority"]["scorer_tokens"] == 0 < found["best_of_n"]["scorer_tokens"]
    assert found["majority"]["policy_tokens"] == found["best_of_n"]["policy_tokens"]
    assert [point["n"] for point in found["curve"] if point["method"] == "pass"] == [1, 2, 4]
    assert len(whole) == 5 * (1 + 5 * 3) and Path("out/curve.png").stat().st_size > 10_000
    assert any(step["evidence"] for row in whole for branch in row["pruned"] for step in branch["steps"])

    lines = Path("out/answers.jsonl").read_text().splitlines(keepends=True)
    Path("out/answers.jsonl").write_text("".join(lines[:-7]) + lines[-7][:40])
    refusal = rlprm("search", search, "--output_dir", "out", status=2).err
    assert "in use" in refusal and "--resume" in refusal
    assert "`search` differs" in rlprm("search", "out", "--resume", "--search.total", "mean", status=2).err
    rlprm("train", "out/recipe.yaml", "--resume")
    assert Path("out/answers.jsonl").read_text().startswith("".join(lines[:-7]))
    assert [row["response"] for row in log("out", "answers")] == [row["response"] for row in whole]


def test_a_search_does_not_go_on_with_other_answers_or_documents(search, rlprm):
    Path("facts.md").write_text("Quick ratio = cash / debts")
    Path("q.json").write_text(json.dumps([{"question": "Quick ratio?", "answer": "3"}]))
    flags = "--data q.json --search.methods beam --search.scorer.knowledge facts.md --search.scorer.agent null"
    rlprm("search", search, *flags.split(), "--output_dir", "trained")
    rlprm("search", search, *flags.split(), "--output_dir", "out", "--search.scorer.path", summary("trained")["scorer"])
    rlprm("search", "out", "--resume")
    finished = contents("out")
    with RunFolder(Path("out")).locked():
        assert "Another process is writing" in rlprm("search", "out", "--resume", status=2).err
    for file, edit in (Path("q.json"), ('"3"', '"4"')), (Path("facts.md"), ("cash", "sales")):
        file.write_text((before := file.read_text()).replace(*edit))
        assert "have changed" in rlprm("search", "out", "--resume", "--search.methods", "greedy", status=2).err
        file.write_text(before)
    assert contents("out") == finished


def test_one_question_shows_its_steps_evidence_and_pruned_branches(search, rlprm):
    flags = ["--search.n", 12, "--search.threshold", 0, "--context", "Item | 2023\nCash | 3"]
    printed = rlprm("search", search, "--question", "What is the quick ratio?\x1b[2J", *flags).out
    assert "[quick_ratio] Quick ratio = " in printed and "pruned" in printed and "policy tokens" in printed
    assert "\x1b" not in printed and not Path("runs").exists()


def test_eval_measures_a_run_its_checkpoint_an_adapter_and_a_model(recipe, rlprm, policy_folder):
    rlprm("train", recipe, "--output_dir", "run", "--rewards", "[mine.py:variety]")
    rlprm("eval", "run", "--output_dir", "final", "--samples", 3)
    after = [row["completion"] for row in log("run", "predictions") if row["phase"] == "after"]
    assert [row["response"] for row in log("final", "answers") if row["method"] == "greedy"] == after
    Path("final/answers.jsonl").write_text("")
    rlprm("eval", "final", "--resume")
    assert list(summary("final")["pass_at"]) == ["1", "2", "3"]

    assert "greedy" in rlprm("eval", "run/checkpoint-2", "--samples", 0).out
    Path("run/final").rename("adapter")
    Path("adapter/tokenizer_config.json").unlink()
    Path("questions.jsonl").write_text(json.dumps({"question": "What is 1 + 2?", "answer": "3"}))
    for model in ("adapter", policy_folder):
        assert "questions: 1 problems" in rlprm("eval", model, "--data", "questions.jsonl", "--samples", 2).out
    assert "no final/" in rlprm("eval", "run", status=2).err


def test_pass_at_k_is_the_unbiased_estimate():
    assert [pass_at(k, samples=4, right=1) for k in (1, 2, 4, 8)] == pytest.approx([0.25, 0.5, 1, 1])
    assert pass_at(2, samples=5, right=2) == pytest.approx(0.7) and pass_at(3, 3, 0) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search.methods beem", "'beam'"),
        ("--search.scorer.agent null --search.methods agent", "With any other, use beam"),
        ("--search.scorer null --rewards [outcome] --search.methods beam", "needs a scorer"),
        ("--search.scorer.knowledge null", "searches a knowledge base"),
        ("--search.scorer.agent.teacher.server http://127.0.0.1:1", "judge or a classifier"),
        ("--tools calculator --search.methods beam", "cannot call tools"),
        ("--search.endpoint.url http://127.0.0.1:1", "cannot be warm-started"),
        ("--search.budget.tokens 0", "search.budget.tokens"),
        ("--data.eval null", "no eval problems"),
        ("--question Why? --context tabel.txt", "no file tabel.txt"),
        ("--data.train -", "no problems to train a PRM on"),
        ("--context x", "goes with --question"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(search, rlprm, flags, message):
    assert message in rlprm("search", search, "--model", "no/such-model", *flags.split(), status=2).err


def test_the_command_trains_an_agent_from_a_teacher_that_then_rewards_a_run(recipe, rlprm, encoder_folder):
    train = ["prm", "train", FIXTURES / "step_labels.jsonl", "--backbone", encoder_folder]
    train += ["--knowledge", BUNDLED / KNOWLEDGE]
    rlprm(*train, "--out", "teacher")
    flags = "--kind agent --agent.teacher.path teacher --agent.threshold 0.4 --agent.closed_book 0.6"
    rlprm(*train, "--out", "agent", *flags.split())
    assert package.load_scorer("agent").threshold == 0.4
    rlprm("train", recipe, "--output_dir", "out", "--rewards", "[{prm: {path: agent}}]", "--warm_start", "null")
    assert "rewards/prm/mean" in Path("out/metrics.jsonl").read_text()


def completions(dialect, bodies):
    """A server whose model starts with a blank line, and writes a good step on every other seed."""

    def answer(path, body, _):
        bodies.append(body)
        written = body["prompt"].rpartition("assistant\n")[2]
        step = "good" if "good" in written or (not written.strip() and body["seed"] % 2) else "poor"
        text = f"\n{step} step\nmore\nAnswer: {step}"[len(written) :]
        stop = next((each for each in body.get("stop", ()) if each in text), None)
        text = text.partition(stop)[0] + stop * (dialect == "keeps the stop") if stop else text
        told = {"stop_reason": stop} if dialect == "vllm" else {}
        return 200 * (path == "/completions") or 404, {"choices": [{"text": text, "finish_reason": "stop", **told}]}

    return answer


class PrefersGood:
    def score(self, traces):
        return [package.Verdict(tuple(0.1 if "poor" in step else 0.9 for step in t.steps)) for t in traces]


@pytest.mark.parametrize("dialect", ["openai", "vllm", "keeps the stop"])
@pytest.mark.parametrize("method", ["beam", "best_of_n", "reject"])
def test_an_endpoint_is_steered_by_any_scorer_from_python(policy_folder, dialect, method):
    with stand_in(completions(dialect, bodies := [])) as url:
        (found,) = package.Searcher(policy_folder, PrefersGood(), endpoint={"url": url}).search(["Why?"], method, n=8)
    assert found.answer == "good" and [step.text for step in found.steps] == ["good step", "more", "Answer: good"]
    assert method == "best_of_n" or all(body["stop"] == ["\n"] for body in bodies)
    assert all(body["prompt"].startswith("<|start|>system") and body["model"] == policy_folder for body in bodies)


def test_an_endpoints_outage_is_never_a_wrong_answer(policy_folder, rlprm, tmp_path):
    with stand_in(lambda *_: (503, {})) as url:
        flags = ["--search.endpoint", f"{{url: '{url}', retries: 0}}", "--output_dir", tmp_path / "out"]
        printed = rlprm("eval", policy_folder, "--data", "finance", "--data.eval.size", 2, *flags, status=1)
    assert "left requests unanswered" in printed.err and not log(tmp_path / "out", "answers")


@pytest.mark.slow
def test_two_ranks_give_the_answers_that_one_does_and_go_on_after_an_interruption(search, rlprm):
    flags = ["--search.methods", "[greedy, best_of_n, agent]"]
    launcher = accelerate_launch(*under("ddp"), "-m", "rlprm", "search", search, "--output_dir", "two", *flags)
    assert launcher.output.count("Results:") == 1
    rlprm("search", search, "--output_dir", "one", *flags)
    lines = Path("two/answers.jsonl").read_text().splitlines(keepends=True)
    Path("two/answers.jsonl").write_text("".join(lines[:7]) + lines[7][:40])
    accelerate_launch(*under("ddp"), "-m", "rlprm", "search", "two", "--resume")
    two, one = ([(r["index"], r["method"], r["response"]) for r in log(run, "answers")] for run in ("two", "one"))
    assert two == one and len(two) == 15
