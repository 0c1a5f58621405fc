from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fixed import FixedTrainer, config
from tiny import END, byte_tokenizer, causal_model

import rlprm
from rlprm.rewards.sprm import HeadTraining, last_tokens, step_weights
from rlprm.trainers.callbacks.alarms import DRIFT_ROWS, alarms
from rlprm.trainers.supervised.prm import ClassifierTraining, untrained_prm
from rlprm.types import Query, Trace, Verdict

TOKENIZER = byte_tokenizer()
ROWS = [{"question": f"Count {'x' * n}", "answer": "1"} for n in range(4)]
TRACES = [Trace(Query("Count x"), (word, f"Answer: {answer}")) for word, answer in (("good", 1), ("bad", 2))]


class HalfRight(FixedTrainer):
    complete = staticmethod(lambda _, sample: [*TOKENIZER.encode("\n".join(TRACES[sample % 2].steps)), END])


def trainer_for(reward, folder, weights=None, share_prefixes=True, **settings):
    args = config(folder, max_completion_length=20, reward_weights=weights, **settings)
    rewards = [rlprm.OutcomeReward(), reward]
    return HalfRight(causal_model(), rewards, args, ROWS, processing_class=TOKENIZER, share_prefixes=share_prefixes)


@pytest.mark.parametrize(
    ("rollouts", "balance", "loss"),
    [
        ([([0.8, 0.4, 0.6], True)], False, 0.2447),
        ([([0.8, 0.4, 0.6], False)], False, 0.1703),
        ([([0.8, 0.4, 0.6], True), ([0.3], False)], True, 0.3629),
        ([([0.8, 0.4, 0.6], True)], True, 0),
    ],
)
def test_sprms_loss(rollouts, balance, loss):
    scores = torch.tensor([score for own, _ in rollouts for score in own])
    weights = torch.tensor([weight for own in step_weights(rollouts, balance) for weight in own])
    targets = torch.tensor([float(right) for own, right in rollouts for _ in own])
    batch = {"head_weights": weights, "head_targets": targets, "completion_mask": 1}
    assert HeadTraining(None, None).loss(scores.logit(), batch) == pytest.approx(loss, abs=1e-3)


@pytest.mark.parametrize(("warmup", "learns"), [(0, False), (30, True)])
def test_only_a_warm_up_moves_a_head_that_starts_by_doubting_every_step(tmp_path, warmup, learns):
    reward = rlprm.SprmReward(learning_rate=0.02, dropout=0, warmup=warmup)
    trainer = trainer_for(reward, tmp_path, [1, 0], max_steps=12, optim="adamw_torch", learning_rate=1e-6)
    torch.nn.init.constant_(reward.scorer.head.layers[-1].bias, -2)
    trainer.train()
    right, wrong = (verdict.trajectory for verdict in reward.scorer.score(TRACES))
    assert (right > wrong + 0.2) == learns


def test_sprm_reads_the_second_to_last_layer_just_before_each_steps_end(tmp_path):
    trainer = trainer_for(reward := rlprm.SprmReward(), tmp_path)
    with trainer._backend() as backend:
        (group,) = trainer.chains.sample(backend, trainer.problems[:1], [(0,)])
    for rollout, verdict in zip(group.rollouts, reward.score([group]), strict=True):
        ids = torch.tensor([[*group.prompt_ids, *rollout.ids]])
        hidden = causal_model()(ids, output_hidden_states=True).hidden_states[-2][0, len(group.prompt_ids) :]
        assert TOKENIZER.decode([rollout.ids[last] for last in last_tokens(rollout)]) == "\n<|end|>"
        expected = reward.scorer.head.eval()(hidden[[last - 1 for last in last_tokens(rollout)]]).sigmoid()
        assert verdict.scores == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(("shares", "checkpointing"), [(True, True), (False, False)])
def test_sprm_learns_from_outcomes_and_scores_alone_afterwards(tmp_path, shares, checkpointing):
    reward = rlprm.SprmReward(learning_rate=0.02, dropout=0, balance=False, warmup=0)
    settings = {"optim": "adamw_torch", "learning_rate": 1e-6, "activation_checkpointing": checkpointing}
    trainer = trainer_for(reward, tmp_path, [1, 0], shares, max_steps=12, **settings)
    before = [verdict.scores for verdict in reward.scorer.score(TRACES)]
    trainer.train()
    trainer.save_model(tmp_path / "final")
    right, wrong = rlprm.load_scorer(tmp_path / "final", placement={"precision": "float32"}).score(TRACES)
    assert right.scores == pytest.approx(reward.scorer.score(TRACES)[0].scores, abs=1e-5)
    agreed = [(b, a) for b, a in zip(before[0], right.scores, strict=True) if b > 0.5]
    agreed += [(1 - b, 1 - a) for b, a in zip(before[1], wrong.scores, strict=True) if b < 0.5]
    assert agreed and all(after > start + 0.2 for start, after in agreed)


def test_recalibration_puts_the_threshold_between_right_and_wrong_and_survives_a_restart(tmp_path):
    def reward():
        lenient = SimpleNamespace(score=lambda ts: [Verdict((0.95 if "good" in t.steps else 0.8, 0.99)) for t in ts])
        return rlprm.ProcessReward(lenient, upkeep=rlprm.UpkeepSettings(every=2))

    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 3}
    trainer_for(whole := reward(), tmp_path, **settings).train()
    assert whole.calibration(0.8) < 0.5 < whole.calibration(0.95)
    trainer_for(resumed := reward(), tmp_path, **settings).train(str(tmp_path / "checkpoint-3"))
    assert resumed.calibration == whole.calibration


def test_a_refresh_teaches_the_prm_and_survives_a_restart(tmp_path, encoder_folder):
    def reward():
        upkeep = rlprm.UpkeepSettings(mode="refresh", every=2, learning_rate=0.01)
        return rlprm.ProcessReward(untrained_prm([], ClassifierTraining(backbone=encoder_folder)), upkeep=upkeep)

    def gap(scorer):
        right, wrong = scorer.score(TRACES)
        return min(right.scores) - min(wrong.scores)

    settings = {"max_steps": 10, "save_strategy": "steps", "save_steps": 7}
    trainer_for(whole := reward(), tmp_path, **settings).train()
    assert gap(whole.scorer) > gap(reward().scorer) + 0.2
    trainer_for(resumed := reward(), tmp_path, **settings).train(str(tmp_path / "checkpoint-7"))
    assert gap(resumed.scorer) == gap(whole.scorer)
    assert gap(rlprm.load_scorer(Path(tmp_path, "checkpoint-10/rewards/process"))) > 0.2


def history(*windows):
    keys = ("accuracy", "rewards/prm/mean", "rewards/prm/outcome_auroc", "steps_per_answer")
    return [
        {key: value + 0.02 * (row % 2) for key, value in zip(keys, window, strict=True)}
        for window in windows
        for row in range(DRIFT_ROWS)
    ]


@pytest.mark.parametrize(
    ("latest", "words"),
    [
        ((0.8, 0.9, 0.85, 4), []),
        ((0.4, 0.5, 0.9, 3), []),
        ((0.5, 0.9, 0.9, 3), ["rises while accuracy falls"]),
        ((0.7, 0.7, 0.9, 6), ["multiplied"]),
        ((0.7, 0.7, 0.6, 3), ["less well"]),
    ],
)
def test_alarms(latest, words):
    found = list(alarms(history((0.4, 0.6, 0.9, 3), (0.7, 0.7, 0.9, 3), latest), ["prm"]))
    assert len(found) == len(words) and all(word in alarm for word, alarm in zip(words, found, strict=True))


def test_a_run_logs_how_well_its_prm_predicts_outcomes_and_warns_when_that_ends(tmp_path, caplog):
    def score(traces):
        trusty = trainer.state.global_step < DRIFT_ROWS
        return [Verdict((0.9 if ("good" in trace.steps) == trusty else 0.1, 0.9)) for trace in traces]

    trainer = trainer_for(rlprm.ProcessReward(SimpleNamespace(score=score)), tmp_path, max_steps=2 * DRIFT_ROWS)
    trainer.train()
    assert [
        row["rewards/process/outcome_auroc"] for row in trainer.state.log_history[DRIFT_ROWS - 1 : DRIFT_ROWS + 1]
    ] == [
        1,
        0,
    ]
    assert caplog.text.count("predicts outcomes less well") == 1
