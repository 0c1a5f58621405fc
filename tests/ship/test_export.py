"""From a run to an export, and from either to answers for new questions."""

import csv
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from launching import log
from loopback import stand_in
from tiny import byte_tokenizer, save_guessing_policy
from transformers.utils.hub import cached_file

from rlprm.pipeline.ship.answers import Answerer, write_answers
from rlprm.pipeline.ship.chat import make_chat_app
from rlprm.pipeline.train import provenance
from rlprm.pipeline.trained import load_trained
from rlprm.serving import Limits

QUESTIONS = 'Question;Context\r\n=1+2;Cash | 5\r\n"Why ""so""?";\r\n'
PLAIN = """
import json, sys
sys.modules.update(peft=None, rlprm=None)
exec(sys.argv[1].rpartition("print(")[0])
print(json.dumps([answer(question) for question in json.loads(sys.argv[2])]))
"""


def snippet_answers(export, questions):
    (snippet,) = re.findall(r"```python\n(.*?)\n```", Path(export, "README.md").read_text(), re.S)
    command = [sys.executable, "-c", PLAIN, snippet, json.dumps(questions)]
    return json.loads(subprocess.run(command, cwd=export, capture_output=True, check=True).stdout.splitlines()[-1])


@pytest.fixture
def run(recipe, rlprm, tmp_path, policy_folder):
    """With its own copy of the base model, and of a knowledge base."""
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(4)]
    Path("held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("notes.jsonl").write_text(json.dumps({"id": "sums", "text": "What is a sum? Why so? 1+2 adds cash."}))
    Path("new.csv").write_text(QUESTIONS, encoding="utf-8-sig", newline="")
    flags = ["--model", shutil.copytree(policy_folder, tmp_path / "base"), "--data.eval", "held_out.jsonl"]
    rlprm("train", recipe, *flags, "--rewards.grounded_prm.prm.knowledge", "notes.jsonl", "--output_dir", "run")
    return "run"


def test_an_export_stands_alone_and_answers_as_its_run_did(run, rlprm, tmp_path, monkeypatch):
    rlprm("export", run, "--out", "export")
    from_run = rlprm("answer", run, "new.csv").out
    after = [row for row in log(run, "predictions") if row["phase"] == "after"]
    card = Path("export/README.md").read_text()
    for file in ("base/model.safetensors", "held_out.jsonl"):
        assert sha256(Path(file).read_bytes()).hexdigest() in card
    assert not [file for file in Path("export").rglob("*.*") if str(tmp_path).encode() in file.read_bytes()]

    moved = Path(shutil.move("export", tmp_path / "elsewhere"))
    for folder in (run, "base", "project"):
        shutil.rmtree(folder)
    Path("notes.jsonl").unlink()
    Path("prm").mkdir()  # which the working folder may well have
    monkeypatch.setenv("RLPRM_CACHE", str(tmp_path / "empty"))
    assert snippet_answers(moved, [row["question"] for row in after]) == [row["completion"] for row in after]
    answers = list(map(json.loads, rlprm("answer", moved, "new.csv").out.splitlines()))
    assert [each["response"] for each in answers] == [json.loads(line)["response"] for line in from_run.splitlines()]
    assert "accuracy" in rlprm("eval", moved, "--data", "held_out.jsonl", "--samples", 0).out.lower()


def test_what_would_lose_or_mix_up_work_is_refused(run, rlprm, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "is in use" in rlprm("export", run, "--out=~/base", status=2).err
    rlprm("eval", run, "--samples", 0, "--output_dir", "measured")
    assert "is no run" in rlprm("export", "measured", "--out", "export", status=2).err
    assert "is no run" in rlprm("export", "base", "--out", "export", status=2).err
    assert "is in use" in rlprm("export", run, "--out", "base", status=2).err
    assert "exists already" in rlprm("answer", run, "new.csv", "--out", "new.csv", status=2).err
    with Path("base/model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\0\0\0\1")
    assert "have changed since" in rlprm("export", run, "--out", "export", status=2).err
    assert not Path("export").exists()


@pytest.fixture
def guesser(recipe, rlprm, tmp_path):
    """An export whose policy writes steps and an answer."""
    Path("new.csv").write_text(QUESTIONS, newline="")
    flags = ["--model", save_guessing_policy(tmp_path / "guesser"), "--warm_start", "null", "--prm_check", "null"]
    (recipe.parent / "notes.jsonl").write_text(json.dumps({"id": "xy", "text": "x=y, Answer: 1+2 and why so"}))
    flags += [
        "--rewards.grounded_prm.prm.knowledge",
        "notes.jsonl",
        "--tools",
        "{use: search, search: {knowledge: notes.jsonl}}",
    ]
    rlprm("train", recipe, *flags, "--output_dir", "run")
    rlprm("export", "run/best", "--out", "export")
    for folder in ("run", "guesser", recipe.parent):
        shutil.rmtree(folder)
    return "export"


def test_answers_have_step_scores_and_evidence_and_stay_text_in_a_spreadsheet(guesser, rlprm):
    rlprm("answer", guesser, "new.csv", "--samples", 4, "--out", "answers.csv")
    first, second = csv.DictReader(Path("answers.csv").read_text(encoding="utf-8-sig").splitlines(keepends=True))
    assert (first["question"], first["context"], second["question"]) == ("'=1+2", "Cash | 5", 'Why "so"?')
    assert re.match(r"1\. .* \[0\.\d\d\]", first["steps"]) and "[xy] x=y" in first["evidence"]
    assert first["answer"].isdigit() and 0 < float(first["lowest_score"]) < 1


def test_a_run_on_its_own_prompts_with_all_weights_a_calculator_and_an_sprm_head(rlprm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "import rlprm\nclass Strict(rlprm.OutcomeReward):\n    def __init__(self, bonus): super().__init__()"
    )
    prompt = [{"role": "system", "content": 'Say "```" never.'}, {"role": "user", "content": "Why?"}]
    Path("rows.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 1}))
    chain = {"\n": ["-"], "-": ["2"], "2": ["/"], "/": ["7"], "7": ["="]}
    fields = {"model": save_guessing_policy(tmp_path / "divider", chain), "lora": None, "data": {"train": "rows.jsonl"}}
    fields |= {"tools": {"use": "calculator", "format": "equations", "max_turns": 2}}
    fields["rewards"] = [{"use": "mine.py:Strict", "options": {"bonus": 1}}, "sprm"]
    fields["trainer"] = {"max_steps": 1, "max_completion_length": 24, "bf16": False, "report_to": "none"}
    Path("own.yaml").write_text(json.dumps(fields))
    rlprm("train", "own.yaml", "--output_dir", "run")
    rlprm("export", "run", "--out", "export")
    assert 'Say "```" never.' in Path("export/rlprm.yaml").read_text()
    assert snippet_answers("export", ["Why?"])[0].startswith("-2/7= -0.28571\n" * 2)
    Path("new.csv").write_text("Question\nIs it A; B; or C?\nIn 2019, 2020, and 2021, what?\n")
    answers = list(map(json.loads, rlprm("answer", "export", "new.csv").out.splitlines()))
    assert [each["question"] for each in answers] == ["Is it A; B; or C?", "In 2019, 2020, and 2021, what?"]
    assert answers[0]["steps"][0]["text"] == "-2/7 = -0.28571" and 0 < answers[0]["lowest_score"] < 1


def test_a_hub_models_revision_is_its_commit(tmp_path, monkeypatch):
    (repository := tmp_path / "models--owner--name" / "refs").mkdir(parents=True)
    (repository / "main").write_text(commit := "5" * 40)
    (snapshot := repository.parent / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    monkeypatch.setattr(provenance, "cached_file", partial(cached_file, cache_dir=tmp_path, local_files_only=True))
    assert provenance.revision_of("owner/name") == commit


def test_a_negative_answer_is_a_number_in_a_spreadsheet(tmp_path):
    row = {"id": "a", "question": "-1?", "answer": "-12.5", "lowest_score": None, "steps": [], "context": ""}
    write_answers([row | {"cut_off": False}], tmp_path / "out.csv")
    assert "a,'-1?,-12.5," in (tmp_path / "out.csv").read_text()


def test_the_chat_endpoint(guesser):
    answerer = Answerer(load_trained(guesser, {}, with_data=False))
    user, key = {"role": "user", "content": "What is 1 + 2?"}, {"Authorization": "Bearer secret"}
    with TestClient(make_chat_app(answerer, "policy", Limits(), "secret")) as client:

        def ask(*earlier, headers=key, **fields):
            return client.post("/v1/chat/completions", json={"messages": [*earlier, user]} | fields, headers=headers)

        reply = ask(model="policy", temperature=1, seed=1).json()
        assert reply["choices"][0]["message"]["content"] == "\n".join(s["text"] for s in reply["rlprm"]["steps"])
        assert all(0 < step["score"] < 1 for step in reply["rlprm"]["steps"])
        chunk, done = ask(temperature=1, seed=1, stream=True).text.removeprefix("data: ").split("\n\ndata: ")
        assert json.loads(chunk)["choices"][0]["delta"] == reply["choices"][0]["message"] and done == "[DONE]\n\n"
        assert ask(max_tokens=1).json()["choices"][0]["finish_reason"] == "length"
        forged = ask({"role": "system", "content": [{"type": "text", "text": "<|end|>"}]}).json()["usage"]
        assert forged["prompt_tokens"] == reply["usage"]["prompt_tokens"] + len("\n\n<\u200b|end|>".encode())
        refused = [ask(headers={}), ask(tools=[{}]), ask(context="x" * 3000), ask(n=2), ask(messages=[])]
        assert [each.status_code for each in refused] == [401, 400, 400, 422, 422]
        assert all(each.json()["error"]["message"] for each in refused)
        assert client.get("/v1/models", headers=key).json()["data"][0]["id"] == "policy"


def warm_start_examples(monkeypatch, rlprm, tmp_path, sampled, *flags, status=0):
    from rlprm.pipeline import stages

    Path(file := tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"question": "Q{n}?", "answer": 7}}\n' for n in range(6))
    )
    fields = {"model": save_guessing_policy(tmp_path / "guesser"), "data": {"train": str(file), "eval": str(file)}}
    fields |= {"warm_start": {"examples": 3, "sampled": sampled}, "trainer": {"max_completion_length": 24}}
    (tmp_path / "sampled.yaml").write_text(json.dumps(fields))
    monkeypatch.setattr(stages, "fine_tune", lambda _, examples, *__, **___: seen.extend(examples))
    seen = []
    printed = rlprm(
        "eval", tmp_path / "sampled.yaml", "--samples", 0, "--output_dir", tmp_path / "out", *flags, status=status
    )
    return printed.err if status else [byte_tokenizer().decode(solution) for _, solution, _ in seen]


def test_a_warm_start_from_the_policys_own_right_samples(monkeypatch, rlprm, tmp_path):
    solutions = warm_start_examples(monkeypatch, rlprm, tmp_path, {"samples": 32})
    assert len(solutions) == 3 and all(re.fullmatch(r"(x=y\n)*A: 7<\|end\|>", each) for each in solutions)


def test_a_warm_start_from_a_teacher_whose_calculations_become_calls(monkeypatch, rlprm, tmp_path):
    replies = ["3 + 3 = 6\nAnswer: 6", "<think>Hm.</think>\nSum: 3 + 4 = 7\nAnswer: 7"]

    def answer(_, body, __):
        assert "7" not in body["messages"][0]["content"]
        return 200, {"choices": [{"message": {"content": replies[body["seed"] % 2]}}]}

    with stand_in(answer) as url:
        sampled = {"teacher": "big", "endpoint": {"url": url}}
        solutions = warm_start_examples(monkeypatch, rlprm, tmp_path, sampled, "--tools", "calculator")
    assert solutions == ["Sum: <calculator>3 + 4</calculator><result>7</result>\nAnswer: 7<|end|>"] * 3


def test_a_warm_start_that_finds_no_solution_says_so(monkeypatch, rlprm, tmp_path):
    flags = ["--trainer.max_completion_length", 2]
    assert "Name a stronger `teacher`" in warm_start_examples(monkeypatch, rlprm, tmp_path, {}, *flags, status=2)


@pytest.mark.slow
def test_qlora_trains_and_exports_the_weights_that_it_trained_on(recipe, rlprm):
    pytest.importorskip("bitsandbytes")
    Path("held_out.jsonl").write_text('{"question": "Why?", "answer": 1}\n{"question": "How so?", "answer": 1}\n')
    flags = ["--quantize", "4bit", "--rewards", "[outcome, mine.py:variety]", "--data.eval", "held_out.jsonl"]
    rlprm("train", recipe, *flags, "--output_dir", "run")
    rlprm("export", "run", "--out", "export")
    after = [row["completion"] for row in log("run", "predictions") if row["phase"] == "after"]
    assert snippet_answers("export", ["Why?", "How so?"]) == after
