"""Rows and models as TRL's users pass them."""

from functools import partial

import pytest
from datasets import IterableDataset
from fixed import FixedTrainer, config
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import END, byte_tokenizer, causal_model, rollout

import rlprm
from rlprm.trainers.rl.datasets import as_problems

CHAT = [{"role": "user", "content": "Which city? A. Porto B. Lisbon"}]
CITIES = ["Porto", "Lisbon"]


def right(columns, responses):
    (problem,) = as_problems([{"prompt": CHAT, **columns}], "rows")
    (reward := rlprm.OutcomeReward()).check([problem])
    return [each for each in responses if reward.grade(problem, rollout(each)).correct]


@pytest.mark.parametrize(
    "options", [{"options": CITIES}, {"choices": CITIES}, {"choices": {"label": ["A", "B"], "text": CITIES}}]
)
@pytest.mark.parametrize("gold", ["B", "Lisbon"])
def test_an_option_beside_a_prompt_is_right_by_letter_or_by_text(options, gold):
    assert right({**options, "answer": gold}, ["A", "B", *CITIES]) == ["B", "Lisbon"]


@pytest.mark.parametrize("gold", ["2", "C", "Faro", ["A", "C"], 1])
def test_an_answer_that_is_no_option_is_refused(gold):
    with pytest.raises(rlprm.UserError, match=r"rows, row 1.*Give its letter"):
        right({"options": CITIES, "answer": gold}, [])


@pytest.mark.parametrize(
    "gold",
    [
        {"reward_model": {"ground_truth": {"target": ["Lisbon", "Lisboa"]}}},
        {"answer": None, "solution": "Lisbon", "answer_aliases": ["Lisboa"]},
    ],
)
def test_any_of_the_alternatives_is_right(gold):
    assert right(gold, ["Lisbon", "Lisboa", "Porto"]) == ["Lisbon", "Lisboa"]


@pytest.mark.parametrize(
    ("begun", "ending"), [(r"\boxed{", "3}"), ("<answer>", "3</answer>"), ("<think>Hm", "3"), ("Answer: 3\n", "3")]
)
def test_a_begun_reply_is_graded_with_its_ending(begun, ending):
    columns = {"prompt": [*CHAT, {"role": "assistant", "content": begun}], "answer": "3"}
    assert right(columns, ["", ending, ending.replace("3", "4")]) == [ending]


def test_held_out_rows_are_graded_by_their_ground_truth(policy_folder, tmp_path):
    rows = [{"prompt": CHAT, "ground_truth": gold} for gold in ("3", "4")]
    unreadable = [{"prompt": CHAT, "ground_truth": {"tests": []}, "solution": "x"}]
    trainer = FixedTrainer(
        policy_folder, lambda ground_truth, **_: [0] * len(ground_truth), config(tmp_path), rows + unreadable, rows
    )
    trainer.complete = lambda *_: [*byte_tokenizer().encode("Answer: 3"), END]
    assert trainer.evaluate()["eval_accuracy"] == 0.5


@pytest.mark.parametrize("beta", [0, 0.1])
@pytest.mark.parametrize("kind", [rlprm.GRPOTrainer, rlprm.PPOTrainer])
def test_an_adapter_loaded_for_inference_is_refused(tmp_path, kind, beta):
    get_peft_model(causal_model(), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path)

    def build(**loading):
        model = PeftModel.from_pretrained(causal_model(), tmp_path, **loading)
        args, rows = config(tmp_path, kind.config_class, beta=beta), [{"prompt": "q", "answer": "1"}]
        return kind(model, rlprm.OutcomeReward(), args, rows, processing_class=byte_tokenizer())

    with pytest.raises(rlprm.UserError, match=r"frozen.*is_trainable=True"):
        build()
    build(is_trainable=True)


def level(level, log_metric, **_):
    log_metric("asked", len(level))
    return level


def test_validation_is_scored_by_reward_functions_and_needs_no_answers(policy_folder, tmp_path):
    rows = [{"prompt": "q", "level": each, "answer": {"tests": []}} for each in (1, 2)]
    settings = {"eval_strategy": "steps", "save_strategy": "best", "metric_for_best_model": "eval_reward"}
    args = config(tmp_path, reward_weights=[2], dataloader_num_workers=1, **settings)
    trainer = FixedTrainer(policy_folder, level, args, rows, [{"prompt": "q", "level": each} for each in (1, 2, 6)])
    trainer.train()
    trained, validated, *_ = trainer.state.log_history
    assert (trained["frac_reward_zero_std"], trained["asked"]) == (1, 8)
    assert [validated[f"eval_{key}"] for key in ("reward", "rewards/level/mean", "asked")] == [6, 3, 3]
    assert "eval_accuracy" not in validated and trainer.state.best_metric == 6


def test_a_function_whose_column_validation_lacks_is_left_out_of_it(policy_folder, tmp_path, caplog):
    rows = [{"prompt": "q", "level": 1, "answer": "3"}]
    metrics = FixedTrainer(policy_folder, level, config(tmp_path), rows, [{"prompt": "q", "answer": "3"}]).evaluate()
    assert metrics.keys() == {"eval_accuracy", "eval_parsable"} and "'level' does not score validation" in caplog.text
    with pytest.raises(rlprm.UserError, match="no gold answer"):
        FixedTrainer(policy_folder, level, config(tmp_path), rows, [{"prompt": "q"}])


def test_an_endless_stream_is_read_as_far_as_the_run_goes(policy_folder, tmp_path):
    stream = IterableDataset.from_generator(lambda: ({"prompt": "q", "level": n} for n in range(10**9)))
    trainer = FixedTrainer(policy_folder, level, config(tmp_path, max_steps=3), stream, stream.take(2))
    trainer.train()
    assert [row["reward"] for row in trainer.state.log_history[:3]] == [0.5, 2.5, 4.5]
    assert trainer.evaluate()["eval_reward"] == 0.5
    with pytest.raises(rlprm.UserError, match=r"Set trainer\.max_steps"):
        FixedTrainer(policy_folder, level, config(tmp_path, max_steps=-1), stream)


def test_a_reward_that_fails_in_validation_costs_no_checkpoint(policy_folder, tmp_path, caplog):
    def inverse(level, **_):
        return [1 / each for each in level]

    rows, held_out = ([{"prompt": "q", "level": each, "answer": "3"}] for each in (1, 0))
    args = config(tmp_path, eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1)
    trainer = FixedTrainer(policy_folder, inverse, args, rows, held_out)
    trainer.train()
    assert list(tmp_path.rglob("checkpoint-1")) and "ZeroDivisionError" in caplog.text
    assert trainer.evaluate().keys() == {"eval_accuracy", "eval_parsable"}


def test_a_function_with_bound_options_can_stay_out_of_validation(policy_folder, tmp_path):
    def constant(completions, value, **_):
        return [value] * len(completions)

    constant.scores_validation = False
    rows = [{"prompt": "q", "answer": "3"}]
    trainer = FixedTrainer(policy_folder, partial(constant, value=1), config(tmp_path), rows, rows)
    assert "eval_reward" not in trainer.evaluate()


def test_the_eval_dataset_is_the_one_given_and_can_be_replaced(policy_folder, tmp_path):
    first, second = ([{"prompt": "q", "level": each}] for each in (1, 2))
    trainer = FixedTrainer(policy_folder, level, config(tmp_path), first, first)
    assert trainer.eval_dataset is first
    trainer.eval_dataset = second
    assert trainer.evaluate()["eval_reward"] == 2


def test_what_a_reward_keeps_from_its_check_is_the_training_problems(policy_folder, tmp_path):
    class Remembering(rlprm.Reward):
        def check(self, problems):
            self.questions = [problem.query.question for problem in problems]

        def score(self, groups):
            return [self.questions.index(group.problem.query.question) for group in groups for _ in group.rollouts]

    FixedTrainer(policy_folder, reward := Remembering(), config(tmp_path), [{"prompt": "a"}], [{"prompt": "b"}])
    assert reward.questions == ["a"]
