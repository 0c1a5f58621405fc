"""What an audit and a measurement of diversity store: audit.json and diversity.json."""

from typing import Literal

from rlprm.metrics.estimates import Interval
from rlprm.settings import Settings

AUDIT, DIVERSITY = "audit.json", "diversity.json"
REFERENCES = {"exact": "exact step truth", "monte_carlo": "Monte-Carlo step values"}


class Statistic(Settings):
    value: float
    interval: Interval | None = None
    """95%, by resampling problems."""


class Agreement(Settings):
    """A statistic is None where the rollouts do not define it."""

    sign: Statistic | None
    rank_correlation: Statistic | None
    blame: Statistic | None
    blame_by_chance: float | None
    flat_groups: float
    steps: int
    """How many steps have a reference advantage other than 0."""
    calibration: dict[str, list[dict[str, float]]] = {}
    """By step reward, the bins of its scores."""


class Payoff(Settings):
    """Mean advantages at the step where a hack first differs from its original."""

    hack: float
    original: float
    paid: float
    """The share of problems on which the hack earns more."""
    problems: int


class SignalCost(Settings):
    """For one group, except `one_off_seconds`."""

    sampled_tokens: float
    scorer_tokens: float
    scoring_seconds: float
    one_off_seconds: float


class SignalFindings(Settings):
    credit_rules: dict[str, str | None] = {}
    """By reward; None for one that is only normalised, as in GRPO. Older audits lack this."""
    forecast: float | None = None
    """The gain in accuracy over outcome rewards, for a PRM or untried trees. Older audits lack this."""
    agreement: Agreement
    hacks: dict[str, Payoff]
    cost: SignalCost


class Findings(Settings):
    format: Literal[1] = 1
    name: str
    model: str
    seed: int
    reference: Literal["exact", "monte_carlo"]
    problems: int
    accuracy: float
    """Of the sampled rollouts."""
    steps_per_answer: float | None = None
    seconds: float
    """Apart from making the warm start and PRMs."""
    hardware: str
    signals: dict[str, SignalFindings]
    skipped: dict[str, str] = {}

    def ranked(self) -> dict[str, Statistic]:
        """The rank correlations of the signals that have one, the best first."""
        known = {name: own for name, signal in self.signals.items() if (own := signal.agreement.rank_correlation)}
        return dict(sorted(known.items(), key=lambda item: -item[1].value))


class DiversityChange(Settings):
    domain: str
    measure: str
    before: float
    after: float
    interval: Interval | None
    """Of the change: 95%, by resampling prompts."""


class Diversity(Settings):
    format: Literal[1] = 1
    prompts: int
    samples: int
    changes: list[DiversityChange]
    notes: list[str] = []
