"""Environments through the trainers and the commands. A random policy calls no tool, so its turns are written."""

import json
from pathlib import Path
from random import Random

import pytest
from fixed import config, train
from launching import log, summary
from tiny import byte_tokenizer, causal_model

import rlprm
from rlprm.errors import RunError
from rlprm.files.yaml import dump_yaml
from rlprm.rollout.backend import Continuation, SharedBackend
from rlprm.tasks.ledger import ACCOUNTS, CLOSED, Ledger

TOKENIZER = byte_tokenizer()


@pytest.fixture(autouse=True)
def bookkeeper(monkeypatch):
    """It posts each entry rightly three times in four, or always when greedy."""

    def turn(request, sampling):
        text = TOKENIZER.decode(request.prefix)
        entry = max(ACCOUNTS, key=text.rfind)
        account = ACCOUNTS[entry] if not sampling.temperature or Random(str(request.seed)).random() < 0.75 else "cash"
        added = Continuation()
        added.take(TOKENIZER.encode("Done<|end|>" if CLOSED in text else f"<post>{account}</post>"), sampling)
        return added

    monkeypatch.setattr(SharedBackend, "extend", lambda _, requests, sampling: [turn(r, sampling) for r in requests])


def trainer_of(folder, rewards=None, factory=lambda: Ledger(2), kind=rlprm.GRPOTrainer, rows=None, **options):
    args = config(folder, kind.config_class, max_completion_length=200, **options.pop("settings", {}))
    return kind(causal_model(), rewards, args, rows, environment_factory=factory, processing_class=TOKENIZER, **options)


@pytest.mark.parametrize("kind", [rlprm.GRPOTrainer, rlprm.PPOTrainer])
def test_an_environment_needs_neither_rewards_nor_data(tmp_path, kind):
    built = []
    trainer = trainer_of(tmp_path, factory=lambda: built.append(Ledger(2)) or built[-1], kind=kind)
    train(trainer)
    row = trainer.state.log_history[0]
    assert row["rewards/Ledger/mean"] == pytest.approx(row["accuracy"]) and 0 < row["rewards/turns/mean"] < 1
    assert (row["steps_per_answer"], row["lost_episodes"], len(built)) == (3, 0, 8)


def test_reward_functions_get_the_instances_and_weights_are_for_those_alone(tmp_path):
    def first_is_right(environments, level, **_):
        return [float(each.right[0]) * scale for each, scale in zip(environments, level, strict=True)]

    rows = [{"level": 1, "seed": seed} for seed in range(4)]
    trainer = trainer_of(tmp_path, first_is_right, rows=rows, eval_dataset=rows, settings={"reward_weights": [2]})
    assert [(each.name, each.weight) for each in trainer.rewards] == [
        ("first_is_right", 2),
        ("Ledger", 1),
        ("turns", 1),
    ]
    train(trainer)
    assert trainer.evaluate()["eval_reward"] == 3


def test_trls_limit_on_turns_holds(tmp_path):
    trainer = trainer_of(tmp_path, settings={"max_tool_calling_iterations": 1, "max_steps": 1})
    (group,) = trainer.sample(trainer.problems[:1], 1)
    assert [call.failure for call in group.rollouts[0].calls] == [None, "limit"]


@pytest.mark.parametrize("kind", [rlprm.GRPOTrainer, rlprm.PPOTrainer])
def test_lost_episodes_are_counted_and_left_out(tmp_path, kind):
    class Flaky(Ledger):
        def reset(self, seed, **_):
            if seed == 1:
                raise OSError("no route")
            return super().reset(seed)

    rows = [{"seed": seed} for seed in range(2)]
    trainer = trainer_of(
        tmp_path, [rlprm.SprmReward()], factory=lambda: Flaky(2), kind=kind, rows=rows, eval_dataset=rows
    )
    train(trainer)
    row, measured = trainer.state.log_history[0], trainer.evaluate()
    assert row["lost_episodes"] == 4 and row["accuracy"] == row["rewards/Flaky/mean"] > 0
    assert (measured["eval_accuracy"], measured["eval_ungraded"]) == (1, 1)
    with pytest.raises(RunError, match="loses every episode: reset: OSError: no route"):
        trainer_of(tmp_path, factory=Flaky, kind=kind, rows=rows[1:]).train()


def test_a_rows_columns_are_the_environments_and_no_gold_answer(tmp_path):
    class Exact(Ledger):
        def reset(self, instruction, target):
            return super().reset(target)

    rows = [{"instruction": "Go", "target": 3}]
    trainer = trainer_of(tmp_path, factory=lambda: Exact(1), rows=rows, eval_dataset=rows)
    assert trainer.evaluate()["eval_accuracy"] == 1
    assert "<post>account</post>" in TOKENIZER.decode(trainer.sample(trainer.problems, 1)[0].prompt_ids)
    rows = [{"prompt": "Go", "answer": "3"}, {"question": "Go", "answer": "3"}]
    assert trainer_of(tmp_path, rows=rows, eval_dataset=rows).evaluate()["eval_accuracy"] == 1


def test_rollout_func_is_refused_with_the_way_to_do_the_same(tmp_path):
    with pytest.raises(rlprm.UserError, match="Move the function's turns into an `environment_factory`"):
        trainer_of(tmp_path, rollout_func=print)


@pytest.fixture
def ledger(tmp_path, policy_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fields = {"extends": "ledger_grpo", "model": policy_folder, "environment": {"options": {"entries": 2}}}
    fields["data"] = {split: {"source": "episodes", "size": 6} for split in ("train", "validation", "eval")}
    fields["trainer"] = {"max_steps": 2, "eval_steps": 2, "bf16": False, "report_to": "none", "num_generations": 4}
    fields["trainer"] |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    Path("ledger.yaml").write_text(dump_yaml(fields))
    return "ledger.yaml"


def test_a_recipe_with_a_warm_start_trees_and_a_prm_on_turns(rlprm, ledger, encoder_folder):
    prm = {"labels": {"method": "monte_carlo", "problems": 6, "samples": 6, "monte_carlo": {"completions": 2}}}
    rewards = ["environment", "turns", {"name": "prm", "prm": prm | {"training": {"backbone": encoder_folder}}}]
    flags = ["--rewards", json.dumps(rewards), "--tree.forks", 1, "--warm_start", "{examples: 2, sampled: {}}"]
    rlprm("train", ledger, *flags, "--output_dir", "run")
    records = log("run", "rollouts")
    assert any(record["fork"] for record in records) and summary("run")["accuracy_after"] == 1
    assert all(record["question"].startswith("Post each entry") for record in records)
    assert {"turns", "prm"} <= records[0]["steps"][0]["scores"].keys()
    rlprm("report", "run")
    assert "100.0%" in rlprm("eval", "run", "--samples", 0).out
    assert "--samples 0" in rlprm("eval", "run", status=2).err


def test_the_audit_finds_that_turn_rewards_track_what_each_turn_adds(rlprm, ledger):
    rlprm("audit", ledger, "--output_dir", "audit", "--audit.completions", 8)
    found = json.loads(Path("audit/audit.json").read_text())["signals"]
    assert found["turns"]["agreement"]["blame"]["value"] > found["environment"]["agreement"]["blame"]["value"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--environment", "null", "--data.train", "finance"], "needs an environment that has `get_reward`"),
        (["--environment", "null"], "add an `environment`"),
        (["--warm_start.examples", 2], "set warm_start.sampled"),
        (["--tools", "{use: calculator, max_turns: 2}"], "move the settings of `tools`"),
        (["--environment.options.length", 2], "cannot be built: TypeError"),
    ],
)
def test_what_cannot_work_is_refused_beforehand(rlprm, ledger, flags, message):
    assert message in rlprm("train", ledger, "--dry-run", *flags, status=2).err
