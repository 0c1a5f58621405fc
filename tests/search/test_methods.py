"""Each method on a scripted policy, whose whole tree of answers is known."""

import random
import re
from dataclasses import dataclass, field
from itertools import product
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, byte_tokenizer, problem

from rlprm.rollout.backend import Continuation, Sampling
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.search.base import Branch, ScoredStep, SearchSettings
from rlprm.search.engine import Engine
from rlprm.search.methods import best, majority, weighted_vote
from rlprm.types import Verdict

TOKENIZER = byte_tokenizer()
LEVELS = [["aaaa", "bbbb", "cccc"], ["dddd", "eeee"], ["Answer: 1", "Answer: 2"]]
PATHS = list(product(*LEVELS))
METHODS = ["majority", "best_of_n", "weighted_vote", "beam", "reject"]


@dataclass
class Tree:
    """Requests with the same prefix take the choices in turn, so that enough of them take every one."""

    steps: StepSettings = field(default_factory=StepSettings)
    sampled: int = 0
    turns: dict = field(default_factory=dict)

    def extend(self, requests, sampling):
        return [self.follow(request, sampling) for request in requests]

    def follow(self, request, sampling):
        asked, _, written = TOKENIZER.decode(request.prefix).rpartition("assistant\n")
        path = [choice for level in LEVELS for choice in level if choice in written]
        for level in LEVELS[len(path) :]:
            turn = self.turns[asked, *path] = self.turns.get((asked, *path), -1) + 1
            path.append(level[turn % len(level)])
            if sampling.stop_texts:
                break
        text = self.steps.separator.join(self.steps.numbered(path))[len(written) :]
        added = Continuation()
        for token in TOKENIZER.encode(text + ("<|end|>" if len(path) == len(LEVELS) else self.steps.separator)):
            added.ids.append(token)
            added.finish = sampling.finish_after(added.ids)
            if added.finish != "length" or len(added.ids) == sampling.max_tokens - request.spent:
                break
        self.sampled += len(added.ids)
        return added


@dataclass
class Table:
    """A score for each prefix, from a seed unless it is given."""

    seed: int = 0
    given: dict = field(default_factory=dict)

    def of(self, steps):
        return self.given.get(steps, random.Random(f"{self.seed}{steps}").random())

    def scores(self, steps):
        return tuple(self.of(steps[: end + 1]) for end in range(len(steps)))

    def score(self, traces):
        return [Verdict(self.scores(trace.steps), tokens=7) for trace in traces]


def search(method, scorer, backend=None, questions=("q",), **settings):
    backend = backend or Tree()
    chains = Chains(Prompter(TOKENIZER), Sampling(60, (END,)), backend.steps, size=1)
    engine = Engine(FrozenPolicy("tree", backend, chains), scorer)
    found = [own for (own,) in engine.search([*map(problem, questions)], (method,), SearchSettings(**settings))]
    return found[0] if len(found) == 1 else found


def finished(answer, *scores):
    return Branch(tuple(ScoredStep(str(score), score) for score in scores), "finished", answer=answer)


@pytest.mark.parametrize(("rule", "total"), [("product", prod), ("min", min), ("sum", sum), ("last", lambda s: s[-1])])
@pytest.mark.parametrize("seed", range(8))
def test_a_wide_beam_finds_what_exhaustive_search_does(rule, total, seed):
    table = Table(seed)
    found = search("beam", table, n=12, width=12, beam_total=rule)
    assert total(table.scores(found.chosen.texts)) == max(total(table.scores(path)) for path in PATHS)
    assert found.chosen.texts in PATHS and tuple(step.score for step in found.steps) == table.scores(found.chosen.texts)


def test_a_beam_keeps_the_best_totals_and_shows_what_it_pruned():
    firsts = {("aaaa",): 0.9, ("bbbb",): 0.6, ("cccc",): 0.1}
    seconds = {("aaaa", "dddd"): 0.2, ("aaaa", "eeee"): 0.7, ("bbbb", "dddd"): 0.95, ("bbbb", "eeee"): 0.4}
    found = search("beam", Table(given=firsts | seconds), n=4, width=2, beam_total="sum", max_steps=2)
    assert found.answer is None and found.chosen.total("sum") == pytest.approx(1.6)
    assert [round(branch.total("sum"), 2) for branch in found.pruned] == [0.1, 1.1, 1.0, 1.55]
    assert found.to_json()["pruned"][1] | {"steps": 1} == {
        "shared": 1,
        "steps": 1,
        "state": "open",
        "answer": None,
        "count": 1,
    }


@pytest.mark.parametrize("split", ["line", "blank_line", "numbered"])
def test_steps_are_cut_as_in_training(split, monkeypatch):
    monkeypatch.setitem(globals(), "LEVELS", [level[:1] for level in LEVELS])
    stepwise, whole = (search(m, Table(), Tree(StepSettings(split=split)), n=1) for m in ("beam", "best_of_n"))
    assert stepwise.chosen.texts == whole.chosen.texts and len(whole.steps) == 3
    assert stepwise.chosen.response == whole.chosen.response and stepwise.answer == "1"


def test_a_formula_joins_its_sentence_as_in_training(monkeypatch):
    monkeypatch.setitem(globals(), "LEVELS", [["Halve it:"], ["$$\n2 / 2\n$$"], ["Answer: 1"], ["---"]])
    stepwise, whole = (search(method, Table(), n=1) for method in ("beam", "best_of_n"))
    assert stepwise.chosen.texts == ("Halve it:\n$$\n2 / 2\n$$", "Answer: 1\n---")
    assert stepwise.steps == whole.steps


@pytest.mark.parametrize(
    "steps",
    [
        ("One is 1. ", "Half is 0.5. ", "Answer: 1"),
        ("Halve it:\n", "$$2 / 2$$\n", "Answer: 1"),
        ("Halve it\n", "---\nand again\n", "Answer: 1"),
    ],
)
def test_a_users_splitter_cuts_steps_as_in_training(steps):
    def write_on(request, sampling):
        written, added = TOKENIZER.decode(request.prefix).rpartition("assistant\n")[2], Continuation()
        added.take(TOKENIZER.encode("".join(steps).removeprefix(written) + "<|end|>"), sampling)
        return added

    policy = Tree(StepSettings(split=lambda text: re.split(r"(?<=\.) +|\n", text)))
    policy.follow = write_on
    stepwise, whole = (search(method, Table(), policy, n=1) for method in ("beam", "best_of_n"))
    assert stepwise.chosen.texts == whole.chosen.texts == tuple(map(str.strip, steps))
    assert stepwise.steps == whole.steps and stepwise.answer == "1"


def test_best_of_n_and_the_weighted_vote_on_med_prms_example():
    branches = [finished("A", 0.9, 0.95), finished("B", 0.8, 0.5), finished("B", 0.6, 0.7), finished(None, 1.0)]
    assert best(branches, "min") is branches[0] and weighted_vote(branches, "min") is branches[2]


def test_a_vote_joins_spellings_of_one_value_and_ignores_missing_answers():
    answers = [None, None, None, "7", "1,500", "1500.0"]
    assert majority([finished(answer) for answer in answers]).answer == "1,500"
    assert majority([finished(None)]).answer is None


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("6/4 = 1.5", "1.5", True),
        ("Yes, it rose", "yes", True),
        ("B. aspirin", "B", True),
        ("net debt is 4", "4", True),
        ("1.54", "1.5", False),
        ("Yes, it rose", "No, it rose", False),
        ("4 or 5", "4", False),
    ],
)
def test_a_vote_joins_answers_that_come_to_the_same(first, second, same):
    for answers in ((first, second), (second, first)):
        assert (majority([*map(finished, ("77", *answers))]).answer != "77") == same


def test_a_step_that_is_too_short_runs_on_as_in_training(monkeypatch):
    monkeypatch.setitem(globals(), "LEVELS", [["a\nbbb"], ["Answer: 1"]])
    stepwise, whole = (search(method, Table(), n=1) for method in ("beam", "best_of_n"))
    assert stepwise.chosen.texts == whole.chosen.texts == ("a\nbbb", "Answer: 1")


def test_a_rejected_step_is_sampled_again_and_the_best_attempt_stays():
    given = {("aaaa",): 0.2, ("bbbb",): 0.6, ("cccc",): 1.0, ("bbbb", "dddd"): 0.3, ("bbbb", "eeee"): 0.1}
    found = search("reject", Table(given=given), n=2)
    assert found.chosen.texts[:2] == ("bbbb", "dddd") and ("aaaa",) in [branch.texts for branch in found.pruned]


@pytest.mark.parametrize("method", METHODS)
def test_a_scorers_outage_still_gives_an_answer_and_is_counted(method):
    silent = Table()
    silent.score = lambda traces: [None] * len(traces)
    found = search(method, silent, n=4)
    assert found.answer and not found.cost.scored_steps and bool(found.cost.unscored_steps) == (method != "majority")


@given(st.sampled_from(METHODS), st.integers(1, 200), st.integers(1, 12))
def test_a_budget_of_tokens_is_never_passed_and_one_answers_worth_gives_an_answer(method, tokens, n):
    backend = Tree()
    found = search(method, Table(), backend, n=n, budget={"tokens": tokens})
    assert found.cost.policy_tokens == backend.sampled <= tokens
    assert (found.answer is not None) == (tokens >= len("aaaa dddd Answer: 1."))
    assert found.out_of_budget == (backend.sampled == tokens)


@pytest.mark.parametrize("method", METHODS)
def test_when_time_runs_out_the_best_answer_so_far_is_returned(method, monkeypatch):
    backend = Tree()
    for module in ("methods", "engine"):  # a token takes a second
        monkeypatch.setattr(f"rlprm.search.{module}.perf_counter", lambda: backend.sampled)
    found = search(
        method, Table(given=dict.fromkeys([("aaaa",), ("bbbb",), ("cccc",)], 0)), backend, n=64, budget={"seconds": 50}
    )
    assert found.answer and found.out_of_budget and found.cost.seconds == backend.sampled < 64 * 5


@pytest.mark.parametrize("method", METHODS[1:])
def test_no_scoring_begins_after_the_deadline_and_earlier_samples_have_theirs(method, monkeypatch):
    backend, table, begun = Tree(), Table(given=dict.fromkeys([("aaaa",), ("bbbb",), ("cccc",)], 0)), []
    for module in ("methods", "engine"):
        monkeypatch.setattr(f"rlprm.search.{module}.perf_counter", lambda: backend.sampled)
    table.score = lambda traces: begun.append(backend.sampled) or Table.score(table, traces)
    found = search(method, table, backend, n=64, budget={"seconds": 50})
    assert max(begun) < 50 <= backend.sampled and found.chosen.total("min") is not None


@pytest.mark.parametrize("method", METHODS)
def test_questions_in_a_batch_get_what_they_would_alone(method):
    together = search(method, Table(), questions=("q", "r", "s"), n=4)
    alone = search(method, Table(), questions=("r",), n=4)
    assert (together[1].chosen, together[1].pruned) == (alone.chosen, alone.pruned)
    assert together[1].cost.scorer_tokens == alone.cost.scorer_tokens
