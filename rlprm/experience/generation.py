"""A generation batch: take problems from the schedule, sample a group for each, score it, and replace flat groups."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import deepcopy
from dataclasses import dataclass, field
from time import perf_counter

from accelerate.utils import gather_object
from trl import GRPOConfig

from rlprm.experience.advantages import is_flat, is_settled
from rlprm.experience.schedule import Pick, Schedule
from rlprm.rewards.base import Judged, OwnsPhase, Phase
from rlprm.rewards.manager import RewardManager, ScoredGroup
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains
from rlprm.types import Group


@dataclass
class GenerationBatch:
    """One rank's part of it. A group goes by its slot: its place among all ranks' groups."""

    groups: dict[int, ScoredGroup] = field(default_factory=dict)
    flat: set[int] = field(default_factory=set)
    """The groups that have nothing to teach by comparison."""
    settled: dict[int, bool] = field(default_factory=dict)
    """Whether each group is all right or all wrong, with no other signal."""
    costs: Counter[str] = field(default_factory=Counter)
    """Tokens and groups, discarded ones included."""
    scoring_seconds: float = 0.0

    def judged_by(self, name: str) -> list[Judged]:
        """Every rollout, with that reward's result; or none, if the reward has no part in this phase."""
        return [
            Judged(scored.group.seen_by(rollout).problem, rollout, result, correct)
            for scored in self.groups.values()
            if name in scored.results
            for rollout, result, correct in zip(
                scored.group.rollouts, scored.results[name], scored.outcomes, strict=True
            )
        ]


class Collector:
    """Makes the generation batches of one phase of training."""

    def __init__(self, phase: Phase, rewards: RewardManager, args: GRPOConfig) -> None:
        self.phase, self.rewards, self._seed = phase, rewards, args.seed
        groups = args.generation_batch_size // args.num_generations
        seed = args.seed if args.data_seed is None else args.data_seed
        self.schedule = Schedule(len(phase.problems), groups, seed, args.shuffle_dataset)
        share = groups // args.world_size
        self._slots = range(args.process_index * share, (args.process_index + 1) * share)
        self._results: list[tuple[int, int, Pick, bool]] = []
        self._ahead: dict[int, Future[list[Group]]] = {}  # by generation

    def sample_ahead(self, backend: Backend, generation: int) -> None:
        """Starts on a batch's groups in another thread. The schedule stays as it is, for any checkpoint meanwhile."""
        dealt = deepcopy(self.schedule).deal(generation)
        picks, thread = [dealt[slot] for slot in self._slots], ThreadPoolExecutor(1)
        self._ahead = {generation: thread.submit(self._sample, backend, picks, generation, self._slots, 0)}
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Until no thread is sampling."""
        wait(self._ahead.values())

    def collect(self, backend: Backend, generation: int) -> GenerationBatch:
        """It makes no collective call, so ranks may resample different numbers of times."""
        phase, batch, self._results = self.phase, GenerationBatch(), []
        slots, dealt = list(self._slots), self.schedule.deal(generation)
        for attempt in range(1 + phase.resamples):
            picks = [self.schedule.stand_in(generation, slot, attempt) if attempt else dealt[slot] for slot in slots]
            ahead = self._ahead.pop(generation, None)
            groups = ahead.result() if ahead else self._sample(backend, picks, generation, slots, attempt)
            start = perf_counter()
            scored_groups = self.rewards.score(groups)
            batch.scoring_seconds += perf_counter() - start
            for slot, pick, scored in zip(slots, picks, scored_groups, strict=True):
                batch.groups[slot], batch.settled[slot] = scored, is_settled(scored)
                self._results.append((attempt, slot, pick, batch.settled[slot]))
                batch.costs.update(
                    prompt_tokens=sum(map(len, {each.prompt_ids for each in scored.group.as_seen()})),
                    sampled_tokens=sum(rollout.sampled_tokens for rollout in scored.group.rollouts),
                    scorer_tokens=scored.scorer_tokens,
                    resampled_groups=attempt > 0,
                )
            if not (slots := [slot for slot in slots if is_flat(batch.groups[slot], phase.min_std)]):
                break
        batch.flat = set(slots)
        return batch

    def _sample(
        self, backend: Backend, picks: list[Pick], generation: int, slots: Sequence[int], attempt: int
    ) -> list[Group]:
        seeds = [(self._seed, generation, slot, attempt) for slot in slots]
        return self.phase.strategy.sample(backend, [self.phase.problems[pick.number] for pick in picks], seeds)

    def rest_settled(self) -> None:
        """Tells the schedule how the last batch went. A collective call, which keeps every rank's schedule the same."""
        self.schedule.note((pick, settled) for _, _, pick, settled in sorted(gather_object(self._results)))


def make_collectors(main: Phase, chains: Chains, rewards: RewardManager, args: GRPOConfig) -> Sequence[Collector]:
    """In the order in which they take over: rewards that have a phase of their own, then all the others."""
    phases = [
        (each.reward.phase(main.problems, chains), rewards.only([each]))
        for each in rewards
        if isinstance(each.reward, OwnsPhase)
    ]
    phases.append((main, rewards.only(each for each in rewards if not isinstance(each.reward, OwnsPhase))))
    return [Collector(phase, own, args) for phase, own in phases if own]
