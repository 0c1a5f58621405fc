"""The table in docs/rewards.md is the specification: each cell is run, or refused, by recipe alone."""

import json
import re
from pathlib import Path

import pytest

from rlprm.files.text import BUNDLED

PAGE = Path(__file__).parents[2] / "docs" / "rewards.md"
SETUPS = {
    "GRPO": "",
    "GRPO, tools": "--tools calculator",
    "GRPO, tree": "--tree.chains 2",
    "GRPO, tree, tools": "--tree.chains 2 --tools calculator",
    "PPO": "--trainer.preset ppo",
    "PPO, tools": "--trainer.preset ppo --tools calculator",
    "PPO, tree": "--trainer.preset ppo --tree.chains 2",
}


def cells():
    (table,) = (block for block in PAGE.read_text().split("\n\n") if block.startswith("| Reward | GRPO"))
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert header[1:] == list(SETUPS)
    return [(row[0].strip("`"), setup, cell) for row in rows for setup, cell in zip(SETUPS, row[1:], strict=True)]


def test_the_table_has_every_preset():
    of_environments = {"environment", "turns"}
    assert {reward for reward, _, _ in cells()} | of_environments == {
        path.stem for path in (BUNDLED / "rewards").glob("*.yaml")
    }


@pytest.mark.parametrize(("reward", "setup", "cell"), cells())
def test_each_cell(recipe, rlprm, encoder_folder, policy_folder, reward, setup, cell):
    tiny = {
        "grounded_prm": {"prm": {"training": {"backbone": encoder_folder, "traces": 16}}},
        "report_prm": {"prm": {"labels": {"method": "corruptions"}}},
        "judge": {"prm": {"judge": {"model": policy_folder, "max_tokens": 2}}},
        "rubric": {"options": {"model": policy_folder, "max_tokens": 2, "criteria": ["Is brief"]}},
        "teacher": {"options": {"model": policy_folder}},
        "reward_model": {"options": {"model": policy_folder}},
        "ranker": {"options": {"model": policy_folder, "max_tokens": 2}},
    }
    flags = ["--rewards", json.dumps([{"preset": reward, **tiny.get(reward, {})}]), *SETUPS[setup].split()]
    if cell == "no":
        message = rlprm("train", recipe, *flags, "--model", "no/such-model", status=2).err
        assert re.search("tree|tools|Expert steps", message.rpartition("yaml:")[2])
        return
    quick = "--warm_start null --data.validation null --data.eval null --trainer.max_completion_length 8"
    rlprm("train", recipe, *flags, *quick.split(), "--output_dir", "out")
    # A random ranker's replies hold no marks.
    series = '"unscored_rollouts": 1.0' if reward == "ranker" else f'"rewards/{reward}/mean"'
    assert cell == "yes" and series in Path("out/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rewards [outcome,expert_step]", "take turns"),
        ("--rewards [outcome,expert_step] --rewards.expert_step.options.rounds 2", "before 'expert_step' hands over"),
        ("--rewards [expert_step] --rewards.expert_step.options.rounds 2", "No reward follows"),
        ("--rewards [expert_step] --rewards.expert_step.options.refills -1", "options.refills"),
        ("--rewards.grounded_prm.credit spo", "scores steps, so its `credit` can only be one of: blame, survivor"),
        ("--tree.chains 4", "no room for a fork"),
        ("--tree.chains 2 --trainer.per_device_train_batch_size 2", "packed whole"),
        ("--tree.choose untried --trainer.use_vllm true", "needs rlprm's sampler"),
        ("--tree.chose random", "Did you mean 'choose'?"),
        ("--tools calculater", "Did you mean 'calculator'?"),
        ("--tools [calculator] --tools.max_turn 2", "Did you mean 'max_turns'?"),
        ("--tools calculator --tools.search.results 3", "not in `use`"),
        ("--tools mine.py:variety", "docstring"),
        ("--tools search --rewards [reference_calls]", "needs gold calls of search"),
        ("--trainer.preset ppo --rewards.grounded_prm.credit process_grpo", "pay PPO for every extra step"),
        ("--trainer.preset ppo --trainer.ddp_find_unused_parameters true", "does not apply to PPO"),
        ("--trainer.gamma 0.9", "set trainer.preset to ppo"),
        ("--trainer.algorithm pop", "Did you mean 'ppo'?"),
        ("--trainer.preset ppo --trainer.lam 2", "from 0 to 1"),
        ("--trainer.preset ppo --resample_flat 1", "Remove `resample_flat`"),
    ],
)
def test_other_mistakes_are_refused_before_any_model_loads(recipe, rlprm, flags, message):
    assert message in rlprm("train", recipe, "--model", "no/such-model", *flags.split(), status=2).err


@pytest.mark.parametrize("name", sorted(path.stem for path in (BUNDLED / "recipes").glob("[fm][ie][nd]_*.yaml")))
def test_each_recipe_on_generated_problems_is_valid(rlprm, name):
    expected = {"fin_ablation": "36 runs of", "fin_long_ablation": "12 runs of"}.get(name, "model: HuggingFaceTB/")
    assert expected in rlprm("train", name, "--dry-run", "--data.train.size", 8).out
