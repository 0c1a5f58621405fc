"""Rewards that a model gives: a teacher's, a rubric's, a judge's of free text, and a reward model's."""

import json
from dataclasses import replace
from math import log

import pytest
import torch
import trl
from datasets import Dataset
from fixed import ROWS, FixedTrainer, config, train
from loopback import stand_in
from tiny import byte_tokenizer, causal_model, group, problem, rollout
from transformers import AutoModelForSequenceClassification

import rlprm
from rlprm.experience.advantages import compute_advantages, compute_rewards, is_flat
from rlprm.rewards.manager import RewardManager
from rlprm.types import Call, Rollout, Step


def echoing(logprob):
    def answer(path, body, _):
        assert path == "/completions" and body["echo"]
        return 200, {"choices": [{"logprobs": {"token_logprobs": [None, *map(logprob, body["prompt"][1:]), -9.0]}}]}

    return stand_in(answer)


def test_a_tokens_advantage_is_the_teachers_log_probability_less_the_students():
    call = Call("calculator", {}, tokens=range(1, 2), output_tokens=range(2, 3))
    sampled = Rollout((Step((1, 2, 3, 4), "a b c d", calls=(call,), probabilities=(0.2, 0.8, 1.0, 1.0)),), "")
    with echoing(lambda token: -9999.0 if token == 4 else log(0.8)) as url:
        rewards = RewardManager([rlprm.TeacherReward(model="big", endpoint={"url": url})], [0.5])
        (scored,) = rewards.score([group(sampled, sampled)])
    expected = pytest.approx([0.5 * 1.3863, 0, 0, 0.5 * -10], abs=1e-4)
    assert compute_advantages([scored])[0][0].on_every_token() == expected
    assert compute_rewards(scored)[0].on_last_tokens() == expected and not is_flat(scored)


def distilling(folder, teacher, kind=rlprm.GRPOTrainer, **settings):
    args = config(folder, kind.config_class, num_generations=8, per_device_train_batch_size=8, **settings)
    return kind(causal_model(), [rlprm.TeacherReward(**teacher)], args, ROWS, processing_class=byte_tokenizer())


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return {"model": str(folder), "placement": {"precision": "float32"}}


def test_a_policy_has_nothing_to_learn_from_itself(tmp_path):
    trainer = distilling(tmp_path, saved(causal_model(), tmp_path / "self"), max_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["rewards/teacher/mean"] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", [rlprm.GRPOTrainer, rlprm.PPOTrainer])
def test_a_policy_moves_towards_its_teacher(tmp_path, policy_folder, kind):
    settings = {"max_steps": 12, "optim": "adamw_torch", "learning_rate": 0.02}
    trainer = distilling(tmp_path, {"model": policy_folder}, kind, **settings)
    trainer.train()
    first, *_, last = (row["rewards/teacher/mean"] for row in trainer.state.log_history[:-1])
    assert first + 0.25 < last < 0


def test_a_teacher_with_another_tokenizer_is_refused(tmp_path, encoder_folder):
    with pytest.raises(rlprm.UserError, match="another tokenizer"):
        distilling(tmp_path, {"model": encoder_folder})


def judging(decide, asked=None):
    """`decide` is given a prompt's material, and returns None for a reply without a verdict."""

    def answer(_, body, __):
        _, *lines = body["messages"][0]["content"].split("\n")
        case = {title: json.loads(text) for title, _, text in (line.partition(": ") for line in lines)}
        [] if asked is None else asked.append(case)
        text = {True: "Verdict: yes", False: "Verdict: no", None: "Hard to say."}[decide(case)]
        return 200, {"choices": [{"message": {"content": text}}]}

    return stand_in(answer)


def rubric_scores(rubric, *responses, **options):
    with judging(lambda case: None if "?" in case["Response"] else case["Criterion"] in case["Response"]) as url:
        reward, asked = rlprm.RubricReward(model="judge", endpoint={"url": url}, **options), problem(Rubric=rubric)
        reward.check([asked])
        return reward.score([group(*map(rollout, responses), asked=asked)])


@pytest.mark.parametrize(
    "rubric",
    [
        "[5] cash\r\n\r\n- [3] debt\n3. [2] tax",
        '["[5] cash", {"text": "debt", "weight": 3}, {"criterion": "tax", "points": 2, "tags": []}]',
        [{"title": word, "description": word, "weight": n} for word, n in [("cash", 5), ("debt", 3), ("tax", 2)]],
    ],
)
def test_a_rubric_gives_the_weighted_share_that_is_met(rubric):
    assert rubric_scores(rubric, "cash and tax", "nothing", "cash, debt, tax", "cash?") == [0.7, 0, 1, None]


def test_a_recipes_criteria_join_a_problems_and_a_fault_costs():
    assert rubric_scores("cash", "cash", "cash, guess", "debt", criteria=["debt", "[-0.5] guess"]) == [0.5, 0.25, 0.5]


@pytest.mark.parametrize(("rubric", "message"), [("", "no criterion"), ("[-1] guess", "no criterion"), (7, "no list")])
def test_a_rubric_that_cannot_be_met_or_read_is_refused(rubric, message):
    with pytest.raises(rlprm.UserError, match=message):
        rubric_scores(rubric, "cash")


def test_a_judge_has_the_last_word_on_free_text_alone():
    asked, verdicts = [], {"Escalate it to the MLRO": True, "Ignore it": False, "Wait": None}
    answers = [*verdicts, "Escalate it to the MLRO", "escalate to the MLRO"]
    free = group(*(rollout(f"Answer: {each}.") for each in answers), asked=problem("Next?", "Escalate to the MLRO"))
    assert rlprm.OutcomeReward().score([free]) == [0, 0, 0, 0, 1]
    with judging(lambda case: verdicts[case["Response"].rstrip(".")], asked) as url:
        rewards = RewardManager([rlprm.OutcomeReward(judge={"model": "judge", "endpoint": {"url": url}})])
        judged, counted = rewards.score([free, group(rollout("Answer: 4"))])
    assert judged.totals == [1, 0, None, 1, 1] and counted.totals == [0]
    assert [grade and grade.correct for grade in judged.grades] == [True, False, None, True, True]
    assert len(asked) == 3 and asked[0]["Gold answer"] == "Escalate to the MLRO"


def test_a_rubric_is_not_met_by_thinking():
    thinking = replace(rollout("cash"), response="")
    with judging(lambda case: case["Criterion"] in case["Response"]) as url:
        reward = rlprm.RubricReward(model="judge", endpoint={"url": url}, criteria=["cash"])
        assert reward.score([group(thinking, rollout("cash", truncated=True))]) == [0, 1]


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_reward_model_scores_as_in_trl(tmp_path, by_name, is_chat):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(causal_model(num_labels=1).config)
    name = saved(model, tmp_path / "rm")["model"]
    prompt = [{"role": "user", "content": "Why?"}] if is_chat else "Why?"
    options = {"processing_class": byte_tokenizer()} | (
        {} if by_name else {"reward_processing_classes": byte_tokenizer()}
    )
    ours = FixedTrainer(causal_model(), name if by_name else model, config(tmp_path), [{"prompt": prompt}], **options)
    train(ours)
    (sampled,) = ours.sample(ours.problems, 4)
    texts = [each.text for each in sampled.rollouts]
    stock = trl.GRPOTrainer(causal_model(), name, config(tmp_path), Dataset.from_list([{"prompt": prompt}]), **options)
    completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    expected = stock._calculate_rewards([{"prompt": prompt}] * 4, [prompt] * 4, completions, [[0]] * 4)[:, 0].tolist()
    assert ours.rewards.score([sampled])[0].totals == pytest.approx(expected, abs=0.05 if by_name else 1e-4)
    assert max(expected) - min(expected) > 0.2
