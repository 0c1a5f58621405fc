"""The published methods and the control that the credit benchmark compares with, written as a user's plug-ins."""

from itertools import accumulate
from math import ceil
from statistics import fmean, pstdev

import torch
from more_itertools import map_reduce
from scipy.special import logit
from transformers import AutoModelForCausalLM

import rlprm
from rlprm.credit.base import suffix_sums
from rlprm.rewards.base import UsesPolicy
from rlprm.rollout.grading import Grader


def mean_score(member):
    return fmean([score for score in member.scores if score is not None] or [0])


def papo(group):
    """PAPO (arXiv 2603.26535): right answers are also ranked among themselves, by their mean step score."""
    right = [mean_score(member) for member in group if member.correct] or [0]
    mean, deviation = fmean(right), pstdev(right) + 1e-4
    return [m.advantages[0] + m.correct * (mean_score(m) - mean) / deviation for m in group]


def prof(group):
    """PROF (arXiv 2509.03403): keep the half of the group whose step scores best fit their outcomes, then do GRPO."""
    right, wrong = (sorted((m for m in group if m.correct == side), key=mean_score) for side in (True, False))
    half = len(group) // 2
    dropped = max(0, min(half, ceil((len(right) - len(wrong) + half) / 2)))
    kept = [*right[dropped:], *wrong[: len(wrong) - (half - dropped)]]
    mean, deviation = fmean(m.reward for m in kept), pstdev(m.reward for m in kept) + 1e-4
    return [any(m is own for own in kept) * (m.reward - mean) / deviation for m in group]


def gigpo(group):
    """GiGPO (arXiv 2505.10978): a step is also compared with those taken from the same state, here the line before."""
    states = [list(enumerate(["", *(step.text for step in m.rollout.steps[:-1])])) for m in group]
    visits = [(state, member.scores[-1]) for member, own in zip(group, states, strict=True) for state in own]
    value = map_reduce(visits, lambda visit: visit[0], lambda visit: visit[1], fmean)
    deviation = pstdev(member.scores[-1] for member in group) + 1e-4
    return [
        [member.advantages[0] + (member.scores[-1] - value[state]) / deviation for state in own]
        for member, own in zip(group, states, strict=True)
    ]


def positive(group):
    """A control that needs no steps: GRPO without its negative advantages."""
    return [max(member.advantages[0], 0) for member in group]


def prime(group):
    """PRIME (arXiv 2502.01456): returns of step rewards with a leave-one-out baseline, scaled to at most 1."""
    rewards = [[logit(score or 0.5) for score in member.scores] for member in group]
    count, total = len(group), sum(map(fmean, rewards))
    returns = [suffix_sums([(count * reward - total) / (count - 1) for reward in own]) for own in rewards]
    largest = max(abs(value) for own in returns for value in own) + 1e-6
    return [[m.advantages[0] + value / largest for value in own] for m, own in zip(group, returns, strict=True)]


class ImplicitPRM(rlprm.StepReward, UsesPolicy):
    """PRIME's: a copy of the policy that learns from outcomes. A step's reward is how much likelier it has become."""

    credit = staticmethod(prime)
    beta, learning_rate = 0.05, 1e-3

    def attach(self, policy, chains, trainer_keywords):
        self.model, self.reference = (AutoModelForCausalLM.from_pretrained(policy.name_or_path) for _ in range(2))
        self.reference.requires_grad_(False)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), self.learning_rate)

    def score(self, groups):
        rows = [(group, rollout) for group in groups for rollout in group.rollouts]
        outcomes = torch.tensor([float(Grader().grade(group.problem, rollout).correct) for group, rollout in rows])
        with torch.enable_grad():
            totals = torch.stack([own.sum() for own in self._rewards(rows)])
            torch.nn.functional.binary_cross_entropy_with_logits(totals, outcomes).backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
        with torch.no_grad():
            found = zip(rows, self._rewards(rows), strict=True)
            return [own.sigmoid()[list(rollout.scorable)].tolist() for (_, rollout), own in found]

    def _rewards(self, rows):
        """For each rollout, (steps,). The toy prompts of a task are all equally long."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor([*g.prompt_ids, *r.ids]) for g, r in rows], True)
        new, old = (
            m(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None]) for m in (self.model, self.reference)
        )
        by_token = self.beta * (new - old)[:, len(rows[0][0].prompt_ids) - 1 :, 0]
        return [
            torch.stack([part.sum() for part in own.tensor_split(list(accumulate(len(s.ids) for s in r.steps)))[:-1]])
            for own, (_, r) in zip(by_token, rows, strict=True)
        ]
