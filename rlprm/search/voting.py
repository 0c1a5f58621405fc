"""Choosing among branches. Only a branch with an answer votes, or is chosen while there is one."""

from collections.abc import Callable, Sequence
from math import inf

from rlprm.scorers.totals import Total
from rlprm.search.branches import Branch
from rlprm.tasks.answers.checker import same_answer


def merit(branch: Branch, rule: Total) -> float:
    """One that could not be scored comes after all that could."""
    total = branch.total(rule)
    return -inf if total is None else total


def best(branches: Sequence[Branch], rule: Total) -> Branch:
    """Of equals, the first."""
    return max(branches, key=lambda branch: (branch.answer is not None, merit(branch, rule)), default=Branch())


def majority(branches: Sequence[Branch]) -> Branch:
    return _winners(branches, lambda _: 1.0)[0]


def weighted_vote(branches: Sequence[Branch], rule: Total) -> Branch:
    """Med-PRM's SC+RM: the best branch for the answer whose branches' scores have the largest sum."""
    return best(_winners(branches, lambda branch: branch.total(rule) or 0.0), rule)


def _winners(branches: Sequence[Branch], weight: Callable[[Branch], float]) -> Sequence[Branch]:
    """A tie goes to the answer with more branches, and then to the one that came first."""
    camps: list[list[Branch]] = []
    spellings: dict[str, list[Branch]] = {}
    for branch in branches:
        if (answer := branch.answer) is not None:
            if answer not in spellings:
                spellings[answer] = next((camp for other, camp in spellings.items() if same_answer(other, answer)), [])
                camps += [] if spellings[answer] else [spellings[answer]]
            spellings[answer].append(branch)
    return max(camps, key=lambda camp: (sum(map(weight, camp)), len(camp)), default=branches or [Branch()])
