"""Rows and models as TRL's users pass them."""

import pytest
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
    trainer = FixedTrainer(policy_folder, lambda ground_truth, **_: [], config(tmp_path), rows + unreadable, rows)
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
