"""A run's environments: which one a problem is for, and what that makes of its prompt and its gold answer."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from rlprm.errors import UserError, naming, suggest
from rlprm.rollout.toolbox import ToolSettings
from rlprm.tools.environments import REWARD, Environment, Forking, Session
from rlprm.types import SOLVED, Episode, Group, Problem, Reference

Factory = Callable[[], Any]
_ROUTE = "environment"


class EnvironmentSettings(ToolSettings):
    """As in TRL, an environment's output counts towards `max_completion_length`."""

    max_turns: int = Field(default=1000, gt=0)
    """How many times a rollout may stop for tools. One more attempt cuts it off."""
    max_output_tokens: int = Field(default=4096, gt=0)
    """Shared among the calls of a turn."""
    timeout_seconds: float = Field(default=60.0, gt=0, le=3600)
    """For each call of a method. A later one loses its episode."""
    solved_at: float = 1.0
    """Without a gold answer, a rollout is right if `get_reward` gives this much."""
    fork: Forking = "replay"
    """A branch repeats its trunk's moves: after a new `reset`, or on a deep copy of the trunk as it was reset."""


class Environments:
    """One for all problems; or several by name, among which each problem's `environment` column chooses."""

    def __init__(self, factories: Factory | Mapping[str, Factory], settings: ToolSettings | None = None) -> None:
        given = (
            settings.model_dump(include=set(EnvironmentSettings.model_fields), exclude_unset=True) if settings else {}
        )
        self.settings = own = EnvironmentSettings(**given)
        named: Mapping[Any, Factory] = factories if isinstance(factories, Mapping) else {None: factories}
        if not named:
            raise UserError("The mapping of environments is empty. Name at least one.")
        self._by_name = {name: Environment(each, own.timeout_seconds, own.fork) for name, each in named.items()}

    def __iter__(self) -> Iterator[Environment]:
        return iter(self._by_name.values())

    def having(self, method: str) -> list[str]:
        """The names of the classes that define it."""
        return list(dict.fromkeys(each.name for each in self if method in each.methods))

    def of(self, problem: Problem) -> Environment:
        if None in self._by_name:
            return self._by_name[None]
        if (name := str(problem.columns.get(_ROUTE, ""))) not in self._by_name:
            advice = suggest(name, self._by_name)
            raise UserError(f"Problem '{problem.id}' must name an environment in its `{_ROUTE}` column. {advice}")
        return self._by_name[name]

    def posed(self, problems: Sequence[Problem], by_gold: bool = False) -> list[Problem]:
        """Checked, and left for `get_reward` to grade, unless answers are to be graded `by_gold` and they have one."""
        for problem in problems:
            environment = self.of(problem)
            with naming(f"Problem '{problem.id}'"):
                environment.check(self._row(problem))
        return [
            each if (by_gold and each.reference.answer) or REWARD not in self.of(each).methods else _by_reward(each)
            for each in problems
        ]

    def begin(self, problem: Problem, seed: Sequence[int]) -> Session:
        return Session(self.of(problem), self._row(problem), [problem.id, *seed]).begin()

    def episode(self, session: Session, group: Group) -> Episode:
        """The end of it. The instance is free for another once no rollout refers to this."""
        reward = session.final_reward()
        is_solved = reward is not None and reward >= self.settings.solved_at
        seen, outcome = (group.problem, group.prompt, group.prompt_ids), (reward, is_solved, session.turn_rewards)
        episode = Episode(*seen, session.instance, *outcome, session.fault, session)
        weakref.finalize(episode, session.release)
        return episode

    def _row(self, problem: Problem) -> dict[str, Any]:
        """A row of TRL's reaches `reset` as it is."""
        row = problem.columns if "prompt" in problem.columns or not problem.query.question else problem.row
        return {name: value for name, value in row.items() if name != _ROUTE or None in self._by_name}


def _by_reward(problem: Problem) -> Problem:
    """Any gold answer becomes a column like another, for `reset` and reward functions to read."""
    gold = {} if "prompt" in problem.columns else {key: problem.row[key] for key in {"answer"} & problem.row.keys()}
    return replace(problem, reference=Reference(SOLVED), columns={**gold, **problem.columns})


def observed(problem: Problem, observation: str) -> Problem:
    """With what `reset` said after its question. As in TRL, a `prompt` gets it straight after its last message."""
    if not observation:
        return problem
    columns, question = dict(problem.columns), "\n\n".join(filter(None, [problem.query.question, observation]))
    match columns.get("prompt"):
        case [*earlier, {"content": str(text)} as last]:
            columns["prompt"] = [*earlier, {**last, "content": text + observation}]
        case str(text):
            columns["prompt"] = text + observation
    return replace(problem, query=replace(problem.query, question=question), columns=columns)
