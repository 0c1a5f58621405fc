"""Rounds of experience: sample groups, score them, replace flat ones, and assign credit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from accelerate.utils import gather_object
from trl import GRPOConfig

from rlprm.credit.outcome import rollout_advantages
from rlprm.experience.batches import Row, token_advantages
from rlprm.experience.schedule import Schedule, Turn
from rlprm.rewards.expert import ExpertStepReward
from rlprm.rewards.panel import RewardPanel, ScoredGroup
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains, Strategy
from rlprm.rollout.trees import Trees, TreeSettings
from rlprm.types import Problem


@dataclass(frozen=True)
class Round:
    """One rank's part of a round of sampling."""

    panel: RewardPanel
    groups: dict[int, ScoredGroup]
    """By their places among all ranks' groups."""
    flat: set[int]
    """The places of the groups that have nothing to teach by comparison."""
    costs: Counter[str]
    """Tokens and groups, discarded ones included."""
    seconds: dict[str, float]
    settled: dict[tuple[int, int], tuple[Turn, bool]] = field(default_factory=dict)
    """By attempt and place, so with discarded groups too: the problem's turn, and whether its group was settled."""

    def advantage_rows(self, args: GRPOConfig, drop_flat: bool) -> list[list[Row]]:
        """(group, rollout). A collective call: some scalings need every rank's scores."""
        scores = gather_object([self.panel.pooled_scores(scored) for scored in self.groups.values()])
        weights = self.panel.pooled_weights
        advantages = rollout_advantages(scores, weights, args.scale_rewards, args.multi_objective_aggregation)
        rows = []
        for slot, scored in self.groups.items():
            kept = not (drop_flat and slot in self.flat)
            parts = zip(scored.group.rollouts, advantages[slot], self.panel.credit(scored), strict=True)
            rows.append([Row(scored.group.prompt_ids, r, token_advantages(r, a * kept, c)) for r, a, c in parts])
        return rows


@dataclass
class Collector:
    problems: Sequence[Problem]
    strategy: Strategy
    panel: RewardPanel
    args: GRPOConfig
    refills: int = 0
    """How many times a flat group is replaced."""
    min_spread: float = 0.0
    until: int | None = None
    """The first round that is left to the next collector."""
    rests: bool = False
    """Whether the problem of a settled group rests."""

    def __post_init__(self) -> None:
        args = self.args
        groups = args.generation_batch_size // args.num_generations
        seed = args.seed if args.data_seed is None else args.data_seed
        self.schedule = Schedule(len(self.problems), groups, seed, args.shuffle_dataset)
        share = groups // args.world_size
        self._slots = range(args.process_index * share, (args.process_index + 1) * share)

    def collect(self, backend: Backend, generation: int) -> Round:
        """It makes no collective call, so ranks may resample different numbers of times."""
        kept: dict[int, ScoredGroup] = {}
        costs, seconds = Counter[str](), defaultdict[str, float](float)
        settled: dict[tuple[int, int], tuple[Turn, bool]] = {}
        slots, dealt = list(self._slots), self.schedule.deal(generation)
        for attempt in range(1 + self.refills):
            turns = [self.schedule.stand_in(generation, slot, attempt) if attempt else dealt[slot] for slot in slots]
            seeds = [(self.args.seed, generation, slot, attempt) for slot in slots]
            groups = self.strategy.sample(backend, [self.problems[turn.number] for turn in turns], seeds)
            with timed(seconds, "scoring"):
                kept.update(zip(slots, self.panel.score(groups), strict=True))
            for slot, turn in zip(slots, turns, strict=True):
                settled[attempt, slot] = turn, self.panel.is_settled(kept[slot])
            costs["prompt_tokens"] += sum(len(group.prompt_ids) for group in groups)
            costs["sampled_tokens"] += sum(rollout.sampled_tokens for group in groups for rollout in group.rollouts)
            costs["scorer_tokens"] += sum(kept[slot].scorer_tokens for slot in slots)
            costs["resampled_groups"] += len(groups) if attempt else 0
            if not (slots := [slot for slot in slots if self.panel.is_flat(kept[slot], self.min_spread)]):
                break
        return Round(self.panel, kept, set(slots), costs, seconds, settled)

    def rest_settled(self, sampled: Round) -> None:
        """A collective call, which keeps every rank's schedule the same."""
        self.schedule.note(result for _, result in sorted(gather_object(list(sampled.settled.items()))))


def make_collectors(
    problems: Sequence[Problem],
    chains: Chains,
    panel: RewardPanel,
    args: GRPOConfig,
    tree: TreeSettings | None,
    resample_flat: int,
    rest_problems: bool,
) -> list[Collector]:
    """In the order in which they take over: one for expert steps, if any, and one for whole answers, if any."""
    collectors = []
    for term in panel.terms:
        if isinstance(expert := term.reward, ExpertStepReward):
            steps, strategy = expert.step_problems(problems), expert.single_steps(chains)
            own = RewardPanel([expert], [term.weight])
            collectors.append(Collector(steps, strategy, own, args, expert.refills, expert.min_spread, expert.rounds))
    if others := [term for term in panel.terms if not isinstance(term.reward, ExpertStepReward)]:
        own = RewardPanel([term.reward for term in others], [term.weight for term in others])
        whole = Trees(chains, tree) if tree else chains
        collectors.append(Collector(problems, whole, own, args, resample_flat, rests=rest_problems))
    return collectors


@contextmanager
def timed(seconds: defaultdict[str, float], phase: str) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds[phase] += perf_counter() - start
