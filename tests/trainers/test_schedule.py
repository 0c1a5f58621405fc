import json
import random
from collections import defaultdict
from itertools import pairwise

import pytest
from fixed import FixedTrainer, config
from tiny import END, byte_tokenizer, group, problem, rollout
from transformers import TrainerCallback

import rlprm
from rlprm.experience import advantages
from rlprm.experience.schedule import LONGEST_REST, Schedule
from rlprm.rewards.manager import RewardManager

TOKENIZER = byte_tokenizer()
ANSWERS = {"easy": ["Answer: 3"], "hard": ["Answer: 4", "a\nb"], "mixed": ["Answer: 3", "Answer: 4"]}
PROBLEMS = [problem(f"{kind} {number}") for number in range(2) for kind in ANSWERS]


def play(schedule, generations, is_settled):
    turns = []
    for generation in generations:
        turns += (dealt := schedule.deal(generation))
        schedule.note((turn, is_settled(turn)) for turn in dealt)
    return turns


def test_each_problem_comes_once_a_pass_wherever_the_schedule_is_entered():
    order = [turn.number for turn in play(Schedule(6, per_generation=4, seed=1), range(3), lambda _: False)]
    assert sorted(order[:6]) == sorted(order[6:]) == list(range(6)) and order[:6] != order[6:]
    assert Schedule(6, 4, seed=1).deal(2)[1].number == order[9]


def test_rests_double_up_to_a_cap_and_a_mixed_group_ends_them():
    turns = play(Schedule(3, 1, seed=0), range(120), lambda turn: turn.number == 0 and turn.epoch != 28)
    assert [turn.epoch for turn in turns if turn.number == 0][:9] == [0, 2, 5, 10, 19, 28, 29, 31, 34]
    assert [turn.epoch for turn in turns if turn.number == 1][:40] == list(range(40))


@pytest.mark.parametrize(("size", "per_generation", "share"), [(1, 4, 1), (5, 4, 1), (40, 8, 0.65), (7, 3, 0.9)])
def test_no_problem_starves_and_a_restored_schedule_goes_on_alike(size, per_generation, share):
    def is_settled(turn):
        return random.Random(str(turn)).random() < share

    schedule, restored = (Schedule(size, per_generation, seed=2) for _ in range(2))
    first = play(schedule, range(17), is_settled)
    restored.restore(json.loads(json.dumps(schedule.state())))
    second = play(schedule, range(17, 60), is_settled)
    assert play(restored, range(17, 60), is_settled) == second
    laps = defaultdict(list)
    for turn in first + second:
        laps[turn.number].append(turn.epoch)
    assert len(laps) == size
    assert all(b - a <= LONGEST_REST + 1 for own in laps.values() for a, b in pairwise([*own, second[-1].epoch]))


def test_a_flat_group_is_not_replaced_by_a_resting_problem():
    schedule = Schedule(10, 1, seed=0)
    play(schedule, range(10), lambda turn: turn.number > 1)
    schedule.deal(10)
    assert {schedule.stand_in(10, 0, attempt).number for attempt in range(1, 30)} == {0, 1}


def test_a_group_is_settled_only_if_no_other_reward_tells_it_apart():
    class Tidy(rlprm.StepReward):
        def score(self, groups):
            return [[float(step != "mess") for step in r.step_texts] for group in groups for r in group.rollouts]

    def is_settled(rewards, *rollouts):
        return advantages.is_settled(*RewardManager([rlprm.OutcomeReward(), *rewards]).score([group(*rollouts)]))

    right, wrong, messy = rollout("Answer: 3"), rollout("Answer: 4"), rollout("mess", "Answer: 4")
    assert is_settled([], right, right) and is_settled([], wrong, messy, rollout("a", truncated=True))
    assert is_settled([Tidy()], wrong, wrong)
    assert not is_settled([], right, wrong) and not is_settled([Tidy()], wrong, messy)


def asked(policy_folder, folder, resume=None, **options):
    """The kind of problem in each group of each update, and how many problems were resting."""
    kinds = []

    class Kinds(TrainerCallback):
        def on_rollouts(self, args, state, records):
            kinds.extend(record["question"].split()[0] for record in records[::4])

    def complete(prompt, sample):
        answers = next(own for kind, own in ANSWERS.items() if f"\n{kind} " in TOKENIZER.decode(prompt))
        return [*TOKENIZER.encode(answers[sample % len(answers)]), END]

    args = config(folder, max_steps=7, save_strategy="steps", save_steps=3)
    options |= {"system_prompt": None, "callbacks": [Kinds()]}
    trainer = FixedTrainer(policy_folder, rlprm.OutcomeReward(), args, PROBLEMS, **options)
    trainer.complete = complete
    trainer.train(resume and str(resume))
    return kinds, [row["resting_problems"] for row in trainer.state.log_history if "resting_problems" in row]


def test_settled_problems_sit_out_the_second_pass_also_after_resuming(policy_folder, tmp_path):
    whole_pass, checkpoint = [*ANSWERS] * 2, tmp_path / "checkpoint-3"
    kinds, resting = asked(policy_folder, tmp_path)
    assert kinds == [*whole_pass, "mixed", "mixed", *whole_pass] and resting == [2, 3, 4, 4, 2, 3, 4]
    assert asked(policy_folder, tmp_path / "resumed", checkpoint) == (kinds[6:], resting)

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["Schedule"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    assert asked(policy_folder, tmp_path / "older", checkpoint)[0] == [*whole_pass, "mixed", "mixed"]
    assert asked(policy_folder, tmp_path / "off", rest_problems=False) == ((whole_pass * 3)[:14], [])
