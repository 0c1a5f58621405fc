"""One round of experience: sample groups, score them, replace flat ones, and assign credit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from accelerate.utils import gather_object
from trl import GRPOConfig

from rlprm.credit.outcome import rollout_advantages
from rlprm.rewards.panel import RewardPanel, ScoredGroup
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains
from rlprm.trainers.batches import Row, credited_rows
from rlprm.trainers.records import Record, group_records
from rlprm.trainers.schedule import Schedule
from rlprm.types import Problem


class Collector:
    def __init__(
        self, problems: Sequence[Problem], chains: Chains, panel: RewardPanel, args: GRPOConfig, resample_flat: int
    ) -> None:
        self.chains, self.panel = chains, panel
        self._args = args
        self._resample_flat = resample_flat
        groups = args.generation_batch_size // args.num_generations
        seed = args.seed if args.data_seed is None else args.data_seed
        self._schedule = Schedule(problems, groups, seed, args.shuffle_dataset)
        share = groups // args.world_size
        self._slots = range(args.process_index * share, (args.process_index + 1) * share)
        self.costs: Counter[str] = Counter()
        """Tokens and groups of the latest round on this rank, discarded groups included."""
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def collect(self, backend: Backend, generation: int) -> list[ScoredGroup]:
        """This rank's groups. It makes no collective call, so ranks may resample different numbers of times."""
        self.costs.clear()
        self.seconds.clear()
        kept: dict[int, ScoredGroup] = {}
        slots = list(self._slots)
        for attempt in range(1 + self._resample_flat):
            problems = [self._schedule.problem(generation, slot, attempt) for slot in slots]
            seeds = [(self._args.seed, generation, slot, attempt) for slot in slots]
            groups = self.chains.sample(backend, problems, seeds)
            with timed(self.seconds, "scoring"):
                kept.update(zip(slots, self.panel.score(groups), strict=True))
            self.costs["prompt_tokens"] += sum(len(group.prompt_ids) for group in groups)
            self.costs["sampled_tokens"] += sum(len(rollout.ids) for group in groups for rollout in group.rollouts)
            self.costs["resampled_groups"] += len(groups) if attempt else 0
            if not (slots := [slot for slot in slots if self.panel.is_flat(kept[slot])]):
                break
        return list(kept.values())

    def assign_credit(self, groups: Sequence[ScoredGroup]) -> tuple[list[Row], list[Record]]:
        """This rank's rows, and a record of each. A collective call: some scalings need every rank's scores."""
        args = self._args
        scores = gather_object([scored.scores for scored in groups])
        advantages = rollout_advantages(
            scores, self.panel.rollout_weights, args.scale_rewards, args.multi_objective_aggregation
        )
        rows, records = [], []
        for slot, scored in zip(self._slots, groups, strict=True):
            own = credited_rows(scored, advantages[slot])
            rows += own
            records += [{"group": slot, **record} for record in group_records(self.panel, scored, own)]
        return rows, records


@contextmanager
def timed(seconds: defaultdict[str, float], phase: str) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds[phase] += perf_counter() - start
