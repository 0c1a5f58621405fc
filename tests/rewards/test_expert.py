from statistics import pstdev

import pytest
from fixed import FixedTrainer, config
from tiny import END, byte_tokenizer, scripted_backend
from transformers import TrainerCallback

import rlprm
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.types import Problem, Query, Reference

TOKENIZER = byte_tokenizer()
WORKED = Problem("p", Query("Solve 4x = 12."), Reference("3", ("4x = 12", "x = 12 / 4")))


def attempt(reward, *texts, problem=WORKED, **steps):
    chains = Chains(Prompter(TOKENIZER, None), Sampling(999, (END,)), rlprm.StepSettings(**steps), len(texts))
    backend = scripted_backend(TOKENIZER, *([text] for text in texts))
    phase = reward.phase([problem], chains)
    (group,) = phase.strategy.sample(backend, phase.problems[-1:], [(0,)])
    return group, reward.score([group])


def test_similarity_to_the_experts_step_after_thinking():
    actions = ["x = 12 / 4", "x = 12 * 4", "so x = 3"]
    texts = [*(f"<think>\nx = 12 / 4\n</think>\n{action}\nignored" for action in actions), "x = 12 / 4<|end|>"]
    group, scores = attempt(rlprm.ExpertStepReward(think=True), *texts)
    assert scores == pytest.approx([1, 0.9, 0.4444, -1], abs=1e-3) and pstdev(scores) == pytest.approx(0.7993, abs=1e-3)
    assert "Steps so far:\n4x = 12\n" in group.prompt[0]["content"] and "12 / 4" not in group.prompt[0]["content"]
    assert group.rollouts[0].text.endswith("/ 4\n")


@pytest.mark.parametrize(
    ("split", "begun", "text"),
    [
        ("line", "4x = 12\n", "x = 12 / 4\nmore"),
        ("blank_line", "4x = 12\n\n", "x = 12 / 4\n\nmore"),
        ("numbered", "Step 1: 4x = 12\n", "Step 2: x = 12 / 4\nStep 3: more"),
    ],
)
def test_without_thinking_the_policy_continues_the_experts_steps_for_one_more(split, begun, text):
    group, scores = attempt(rlprm.ExpertStepReward(), text, "\n<|end|>", "x = 12 / 4", split=split)
    assert TOKENIZER.decode(group.prompt_ids).endswith(f"assistant\n{begun}")
    assert scores == [1, -1, -1] and "more" not in group.rollouts[0].text


def test_a_long_repetitive_step_is_not_taken_for_junk():
    expert = "1 + 2 + " * 40
    problem = Problem("p", Query("?"), Reference("1", (f"x {expert}",)))
    assert attempt(rlprm.ExpertStepReward(), f"y{expert}\n", problem=problem)[1][0] > 0.95


class Records(TrainerCallback):
    def __init__(self):
        self.rounds = []

    def on_rollouts(self, args, state, records):
        self.rounds.append(records)


def train(policy_folder, tmp_path, rewards, **settings):
    records, texts = Records(), ["x = 12 / 4", "x = 12 / 5", "x = 12 / 4", "Answer: 3"]
    args = config(tmp_path, max_completion_length=20, **settings)
    trainer = FixedTrainer(policy_folder, rewards, args, [WORKED], callbacks=[records])
    trainer.complete = lambda _, sample: [*TOKENIZER.encode(texts[sample]), END]
    trainer.train()
    return trainer.state.log_history, records.rounds


@pytest.mark.parametrize(("min_spread", "refilled"), [(0.01, 0), (0.9, 6)])
def test_groups_of_little_spread_are_refilled_and_then_dropped(policy_folder, tmp_path, min_spread, refilled):
    reward = rlprm.ExpertStepReward(min_spread=min_spread, refills=3)
    history, (records,) = train(policy_folder, tmp_path, reward, max_steps=1)
    assert history[0]["resampled_groups"] == refilled
    assert any(record["steps"][0]["advantage"] for record in records) == (not refilled)


def test_whole_answers_take_over_after_the_experts_rounds(policy_folder, tmp_path):
    rewards = [rlprm.ExpertStepReward(rounds=1), rlprm.OutcomeReward()]
    _, (first, second) = train(policy_folder, tmp_path, rewards, log_completions=True)
    assert {record["problem"] for record in first} == {"p#1", "p#2"} and list(first[0]["rewards"]) == ["expert_step"]
    assert [record["rewards"] for record in second[:4]] == [{"outcome": score} for score in (1, 0, 1, 1)]
