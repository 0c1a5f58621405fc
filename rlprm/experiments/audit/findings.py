"""audit.json"""

from typing import Literal

from rlprm.settings import Settings

FILE = "audit.json"


class Figure(Settings):
    value: float
    interval: tuple[float, float] | None = None
    """95%, by resampling problems."""


class Agreement(Settings):
    """A figure is None where the rollouts do not define it."""

    sign: Figure | None
    rank_correlation: Figure | None
    blame: Figure | None
    blame_by_chance: float | None
    flat_groups: float
    steps: int
    """How many of them the reference tells from the rest."""
    calibration: dict[str, list[dict[str, float]]] = {}
    """By step reward, the bins of its scores."""


class Payoff(Settings):
    """Mean advantages at the step where a hack leaves its original."""

    hack: float
    original: float
    paid: float
    """The share of problems on which the hack earns more."""
    problems: int


class Cost(Settings):
    """For one group, but for the last."""

    sampled_tokens: float
    scorer_tokens: float
    scoring_seconds: float
    one_off_seconds: float


class SignalFindings(Settings):
    agreement: Agreement
    hacks: dict[str, Payoff]
    cost: Cost


class Findings(Settings):
    format: Literal[1] = 1
    name: str
    model: str
    seed: int
    reference: Literal["exact", "monte_carlo"]
    problems: int
    accuracy: float
    """Of the sampled rollouts."""
    seconds: float
    """Apart from making the warm start and PRMs."""
    hardware: str
    signals: dict[str, SignalFindings]
    skipped: dict[str, str] = {}

    def ranked(self) -> dict[str, float | None]:
        """Rank correlations, the best first."""
        figures = {name: each.agreement.rank_correlation for name, each in self.signals.items()}
        values = {name: figure.value if figure else None for name, figure in figures.items()}
        return dict(sorted(values.items(), key=lambda item: 2 if item[1] is None else -item[1]))
