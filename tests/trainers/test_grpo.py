import copy
import logging

import pytest
import torch
from datasets import Dataset
from fixed import ROWS, FixedTrainer, config, share_of_forties
from tiny import DYNAMIC_POSITIONS, END, byte_tokenizer, causal_model, group, problem, rollout
from transformers import TrainerCallback

import rlprm
from rlprm.experience.advantages import compute_advantages
from rlprm.rewards.manager import RewardManager
from rlprm.trainers.rl.grpo import through_last_advantage

TOKENIZER = byte_tokenizer()


class Records(TrainerCallback):
    def __init__(self):
        self.rounds = []

    def on_rollouts(self, args, state, records):
        self.rounds.append(records)


class GoodSteps(rlprm.StepReward):
    def score(self, groups):
        return [[float("good" in step) for step in r.step_texts] for group in groups for r in group.rollouts]


def scripted(policy_folder, tmp_path, texts, rewards, **settings):
    """The micro-batch that reaches the loss when the policy writes `texts`; those ending "..." are cut off."""
    sizes = {"num_generations": len(texts), "per_device_train_batch_size": len(texts), "gradient_accumulation_steps": 1}
    trainer = FixedTrainer(policy_folder, rewards, config(tmp_path, **sizes, **settings), [problem()])
    trainer.complete = lambda _, sample: TOKENIZER.encode(texts[sample]) + [END] * (not texts[sample].endswith("..."))
    return trainer._generate_and_score_completions(0)[0]


def series(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def test_equal_outcomes_with_different_steps_reach_the_loss_with_different_advantages(policy_folder, tmp_path):
    texts = ["good\npoor\nAnswer: 3", "poor\ngood\nAnswer: 3"]
    batch = scripted(policy_folder, tmp_path, texts, [rlprm.OutcomeReward(), GoodSteps()])
    assert batch["advantages"][0].tolist() == [0.5] * 5 + [-0.5] * 5 + [0.0] * 10
    assert not batch["advantages"][1].any()
    assert [TOKENIZER.decode(ids[:-1]) for ids in batch["completion_ids"]] == texts


@pytest.mark.parametrize("masked", [False, True])
def test_a_cut_off_completion_is_masked_or_penalised(policy_folder, tmp_path, masked):
    texts = ["Answer: 4", "Answer: 3\n..."]
    batch = scripted(
        policy_folder, tmp_path, texts, rlprm.OutcomeReward(truncated=-1), mask_truncated_completions=masked
    )
    assert batch["advantages"][1] < 0 < batch["advantages"][0]
    assert batch["completion_mask"].sum(1).tolist() == [10, 0 if masked else 13]
    assert batch["num_items_in_batch"] == batch["completion_mask"].sum()


@pytest.mark.parametrize("credit", [None, "tree_grpo", "treerl", "spo"])
def test_no_answer_is_worse_than_a_wrong_one_and_is_not_graded_worse(credit):
    rollouts = [rollout("Answer: 3"), rollout("Answer: 4"), rollout("a", "b"), rollout("Answer: 3", truncated=True)]
    (scored,) = RewardManager([rlprm.OutcomeReward(credit=credit)]).score([group(*rollouts)])
    assert scored.totals == [1, 0, -0.5, -0.5]
    assert [grade.correct for grade in scored.grades] == [True, False, False, False]
    right, wrong, silent, cut = (own.steps[0] for own in compute_advantages([scored])[0])
    assert right > wrong > silent == cut


@pytest.mark.parametrize(("settings", "is_idle"), [({}, True), ({"beta": 0.1}, False), ({"entropy_coef": 0.1}, False)])
def test_an_update_with_no_signal_leaves_the_weights_and_adam_alone(policy_folder, tmp_path, settings, is_idle):
    states = []

    class States(TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            states.append(copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]))

    # The first and last updates have one flat micro-batch, and the second has two.
    rows = [{**ROWS[0], "flat": flat} for flat in (False, True, True, True, True, False)]
    args = config(tmp_path, max_steps=3, optim="adamw_torch", weight_decay=0.1, **settings)
    FixedTrainer(policy_folder, share_of_forties, args, rows, callbacks=[States()]).train()
    assert [float(adam[0]["step"]) for _, adam in states] == ([1, 1, 2] if is_idle else [1, 2, 3])
    if is_idle:
        torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)


def test_only_tokens_after_the_last_advantage_are_skipped():
    by_token = torch.tensor([[0.0, 1.0, 0.0], [0.0, 0.0, 0.0]])
    assert through_last_advantage(by_token).tolist() == [[True, True, False], [False] * 3]


def test_a_flat_group_costs_no_update_pass(policy_folder, tmp_path):
    trainer = FixedTrainer(policy_folder, share_of_forties, config(tmp_path, max_steps=1), ROWS)
    tokens = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    trainer.train()
    assert tokens[0] > 20 and tokens[1] == 2
    assert series(trainer, "flat_groups") == [0.5]


def test_flat_groups_are_resampled_a_bounded_number_of_times(policy_folder, tmp_path):
    def run(rows):
        trainer = FixedTrainer(policy_folder, share_of_forties, config(tmp_path, max_steps=1), rows, resample_flat=3)
        trainer.train()
        return series(trainer, "flat_groups")[0], series(trainer, "resampled_groups")[0]

    flat, resampled = run(ROWS)
    assert flat == 0 and resampled >= 1
    assert run([{**row, "flat": True} for row in ROWS]) == (1, 6)


def test_reward_rises_on_a_toy_task(policy_folder, tmp_path):
    def digits(completions, **_):
        return [sum(map(str.isdigit, text)) / 12 for text in completions]

    args = config(tmp_path, max_steps=30, optim="adamw_torch", learning_rate=0.02, per_device_train_batch_size=16)
    trainer = rlprm.GRPOTrainer(policy_folder, digits, args, Dataset.from_dict({"prompt": ["Count: "] * 8}))
    trainer.train()
    rewards = series(trainer, "rewards/digits/mean")
    assert rewards[0] < 0.1 and rewards[-1] > 0.5


def test_each_series_is_logged_apart(policy_folder, tmp_path):
    def brevity(completions, answer, level, log_metric, log_extra, trainer_state, **_):
        assert completions[0][0]["role"] == "assistant" and set(answer) == {"3"} and set(level) == {"easy"}
        log_metric("seen_step", trainer_state.global_step)
        log_extra("position", list(range(len(completions))))
        return [None, *(-len(messages[0]["content"]) for messages in completions[1:])]

    rows = [{"question": "What is 1 + 2?", "answer": "3", "level": "easy"}]
    args, records = config(tmp_path, beta=0.1, eval_strategy="steps", eval_steps=2, log_completions=True), Records()
    rewards = [rlprm.OutcomeReward(), GoodSteps(), brevity]
    trainer = rlprm.GRPOTrainer(policy_folder, rewards, args, rows, {"a": rows, "b": rows}, callbacks=[records])
    trainer.train()

    first = records.rounds[0]
    assert series(trainer, "steps_per_answer")[0] == sum(len(record["steps"]) for record in first) / 8
    assert series(trainer, "completions/clipped_ratio")[0] == sum(record["truncated"] for record in first) / 8
    assert series(trainer, "num_tokens")[0] == sum(r["tokens"] + r["prompt_tokens"] / 4 for r in first)
    assert series(trainer, "unscored_rollouts")[0] >= 1 / 8
    assert series(trainer, "seen_step") == [0, 1]
    assert [record["extra"]["position"] for record in first] == list(range(8))
    assert series(trainer, "eval_a_accuracy") == series(trainer, "eval_b_accuracy") == [0]
    for name in ["entropy", "seconds/sampling", "seconds/scoring", "seconds/update"]:
        assert len(series(trainer, name)) == 2 and min(series(trainer, name)) > 0
    for name in ["accuracy", "kl", "rewards/outcome/mean", "rewards/GoodSteps/mean", "rewards/brevity/mean"]:
        assert len(series(trainer, name)) == 2


def test_a_model_that_cannot_be_packed_trains_and_says_so(tmp_path, caplog):
    model = causal_model(**DYNAMIC_POSITIONS)
    with caplog.at_level(logging.WARNING, "rlprm"):
        trainer = rlprm.GRPOTrainer(model, share_of_forties, config(tmp_path), ROWS, processing_class=byte_tokenizer())
    trainer.train()
    assert "position encoding" in caplog.text
    assert not trainer.shares_prefixes and trainer.state.global_step == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"importance_sampling_level": "sequence"}, "erase step credit"),
        ({"loss_type": "vespo"}, "erase step credit"),
        ({"off_policy_mask_threshold": 0.5}, "erase step credit"),
        ({"loss_type": "bnpo"}, "Use dapo"),
        ({"loss_type": "dpo"}, "Did you mean 'dapo'"),
        ({"use_vllm": True, "top_p": 0.9, "top_k": 64}, "bias the importance correction"),
        ({"repetition_penalty": 1.1}, "repetition_penalty is not supported"),
        ({"ds3_gather_for_generation": False}, "not supported"),
        ({"temperature": 0.0}, "more than 0"),
        ({"num_iterations": 2, "save_strategy": "steps", "save_steps": 3}, "does not resume"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_before_the_model_loads(tmp_path, settings, message):
    with pytest.raises(rlprm.UserError, match=message):
        rlprm.GRPOTrainer("no/such-model", GoodSteps(), config(tmp_path, **settings), ROWS)
