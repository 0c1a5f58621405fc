import random
from types import SimpleNamespace

import pytest
from fixed import FixedTrainer, config
from tiny import END, byte_tokenizer, problem
from transformers import TrainerControl, TrainerState

import rlprm
from rlprm.trainers.callbacks import alarms

TOKENIZER = byte_tokenizer()


def updates_until_stopped(args, success_rate, rounds, seed=0):
    """For a policy that is right by chance, on 32 rollouts a round."""
    rng, watch, state, control = (
        random.Random(seed),
        alarms.WatchForStalls([], isinstance(args, rlprm.PPOConfig), True, False),
        TrainerState(),
        TrainerControl(),
    )
    watch.on_train_begin(args, state, control)
    for state.global_step in range(1, rounds + 1):
        records = []
        for slot in range(32 // args.num_generations):
            grades = [rng.random() < success_rate for _ in range(args.num_generations)]
            shared = {"group": slot, "truncated": False, "rewards": {}, "settled_group": len(set(grades)) == 1}
            records += [shared | {"correct": grade} for grade in grades]
        watch.on_rollouts(args, state, records)
        watch.on_step_end(args, state, control)
        if control.should_training_stop:
            return state.global_step
    return None


@pytest.mark.parametrize(
    ("kind", "size", "window"), [(rlprm.GRPOConfig, 8, 40), (rlprm.GRPOConfig, 2, 25), (rlprm.PPOConfig, 1, 25)]
)
def test_a_policy_that_is_rarely_right_or_rarely_wrong_goes_on(tmp_path, kind, size, window):
    args = config(tmp_path, kind, num_generations=size, per_device_train_batch_size=8)
    assert [updates_until_stopped(args, rate, 200) for rate in (0, 0.05, 0.95, 1)] == [window, None, None, window]


@pytest.fixture
def train(policy_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(alarms, "WINDOW", {"groups": 6})

    def run(texts, *rewards, resume=None, **options):
        args = config(tmp_path, max_steps=7, save_strategy="steps", save_steps=2)
        trainer = FixedTrainer(policy_folder, [rlprm.OutcomeReward(), *rewards], args, [problem()], **options)
        ends = [[END] * (not text.endswith("...")) for text in texts]
        trainer.complete = lambda _, sample: TOKENIZER.encode(texts[sample]) + ends[sample]
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return SimpleNamespace(updates=trainer.state.global_step, reason=trainer.stalled)

    return run


@pytest.mark.parametrize(
    ("texts", "kind", "remedy"),
    [
        (["Answer: 4"] * 3 + ["so..."], "all wrong", "larger warm start"),
        (["Answer: 3"] * 4, "all right", "harder problems"),
        (["Answer: 4"] + ["so..."] * 3, "cut off", "max_completion_length"),
    ],
)
def test_a_run_with_nothing_to_learn_from_stops_and_says_why(train, caplog, texts, kind, remedy):
    run = train(texts)
    assert run.updates == 3 and f"of the last 6 groups, 6 were {kind}" in run.reason and remedy in run.reason
    assert caplog.text.count(run.reason) == 1


def test_an_interrupted_run_stops_at_the_same_update_and_a_stopped_one_gets_a_new_window(train):
    assert [train(["Answer: 3"] * 4, resume=update).updates for update in (None, 2, 3)] == [3, 3, 6]


def test_a_run_that_goes_on_is_warned_once(train, caplog):
    def place(completions, **_):
        return list(range(len(completions)))

    run = train(["Answer: 4"] * 3 + ["so..."], place)
    assert (run.updates, run.reason) == (7, None) and caplog.text.count("6 were cut off and 18 were wrong") == 1
    run = train(["Answer: 3"] * 4, stop_when_stalled=False)
    assert (run.updates, run.reason) == (7, None) and caplog.text.count("were all right") == 1
