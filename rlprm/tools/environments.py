"""Environments as TRL defines them: `reset` begins an episode, public methods are tools, and `get_reward` scores it."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from typing import Any, Literal, Self
from zlib import crc32

import numpy as np

from rlprm.errors import UserError
from rlprm.plugins import name_of
from rlprm.tools.base import Tool
from rlprm.tools.running import run_within
from rlprm.types import Call, Query

REWARD, TURN_REWARD = "get_reward", "get_turn_reward"
_RESERVED = ("reset", REWARD, TURN_REWARD)
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
"""What a bad move or argument raises. The policy is shown these, as in TRL. Any other error is the environment's."""

Forking = Literal["replay", "copy"]


class Method(Tool):
    """One of an environment's tools."""

    session: "Session"

    def __init__(self, instance: Any, attribute: str) -> None:
        super().__init__(getattr(instance, attribute))
        self.may_block = False  # as in TRL, an instance is used on the thread that made it
        self._attribute = attribute

    def bound_to(self, session: "Session") -> Self:
        bound = copy(self)
        bound.session, bound._function = session, getattr(session.instance, self._attribute)
        return bound

    def call(self, query: Query, arguments: Mapping[str, Any]) -> Any:
        if self.is_async:
            return self._awaited(arguments)
        with self.session.moving(self.name, arguments) as move, self.session.seeded():
            move.result = str(self._function(**deepcopy(arguments)))
        return move.result

    async def _awaited(self, arguments: Mapping[str, Any]) -> str:
        with self.session.moving(self.name, arguments) as move:
            move.result = str(await self._function(**deepcopy(arguments)))
        return move.result


class Environment:
    """A factory, and its idle instances. As in TRL, each is built once and reset often."""

    def __init__(self, factory: Callable[[], Any], seconds: float, forking: Forking = "replay") -> None:
        if not callable(factory):
            raise UserError(f"{factory!r:.80} cannot make an environment. Give its class, and not an instance.")
        self.factory, self.seconds, self.forking = factory, seconds, forking
        try:
            first = run_within(factory, seconds)
        except Exception as error:
            raise UserError(f"The environment '{name_of(factory)}' cannot be built: {_describe(error)}.") from error
        self.idle, self.name = [first], type(first).__name__
        self.methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction) if name[0] != "_"]
        if "reset" not in self.methods:
            raise UserError(f"The environment '{self.name}' has no `reset`. Add `def reset(self, **row)`.")
        self.tools = [Method(first, name) for name in self.methods if name not in _RESERVED]
        self._reset = inspect.signature(first.reset)

    def check(self, row: Mapping[str, Any]) -> None:
        try:
            self._reset.bind(**row)
        except TypeError as error:
            raise UserError(
                f"{self.name}.reset cannot be called: {error}. It must take `**kwargs`, and may ask for: "
                f"{', '.join(row)}."
            ) from None


@dataclass
class _Move:
    tool: str
    arguments: Mapping[str, Any]
    result: str = ""


@dataclass
class _Turn:
    moves: list[_Move] = field(default_factory=list)
    reward: float | None = None


class Session:
    """One episode, on an instance of its own. After a `fault`, nothing more is asked of that instance."""

    def __init__(self, environment: Environment, row: Mapping[str, Any], seed: object) -> None:
        self.environment, self._row, self.seed = environment, row, seed
        self.instance: Any = None
        self.fault: str | None = None
        self.observation: str | None = None
        """What `reset` said; None if it failed."""
        self._turns: list[_Turn] = []
        self._turn = _Turn()
        self._as_reset: Any = None
        self._is_copy = False

    def begin(self) -> Self:
        environment = self.environment
        self.instance = environment.idle.pop() if environment.idle else self._ask("building it", environment.factory)
        with self.seeded():
            said = self._ask("reset", lambda: self.instance.reset(**deepcopy(self._row)))
        if not isinstance(said, str | None):
            raise UserError(f"{environment.name}.reset returned {said!r:.80}. Return text, or None.")
        if not self.fault:
            self.observation = said or ""
            self._as_reset = self._copied(self.instance) if environment.forking == "copy" else None
        return self

    def fork(self, turns: int) -> "Session":
        """Another episode, which has taken the first of this one's turns."""
        branch = Session(self.environment, self._row, self.seed)
        if self._as_reset is None:
            branch.begin()
        else:
            branch.instance, branch._as_reset = self._copied(self._as_reset), self._as_reset
            branch.observation, branch._is_copy = self.observation, True
        for turn in self._turns[:turns]:
            for move in () if branch.fault else turn.moves:
                with suppress(*_REFUSALS):
                    branch._ask(move.tool, partial(branch.tools[move.tool].call, Query(""), move.arguments), _REFUSALS)
            branch.end_turn()
        said, expected = (branch.observation, branch._turns), (self.observation, self._turns[:turns])
        if not branch.fault and self.observation is not None and said != expected:
            raise UserError(
                f"{self.environment.name} answered the same moves in another way, so its episodes cannot be forked. "
                "Seed it from its row; set `fork: copy` if `copy.deepcopy` copies all its state; or "
                "do without trees and Monte-Carlo labels."
            )
        return branch

    @property
    def tools(self) -> dict[str, Tool]:
        return {tool.name: tool.bound_to(self) for tool in self.environment.tools}

    @property
    def turn_rewards(self) -> tuple[float | None, ...]:
        return tuple(turn.reward for turn in self._turns)

    def end_turn(self, calls: Sequence[Call] = ()) -> None:
        """A call that timed out in a thread of its own is still running, and could not say so itself."""
        if late := {call.tool for call in calls if call.failure == "timeout"} & {
            t.name for t in self.environment.tools
        }:
            self.fault = self.fault or f"{min(late)}: it did not return"
        self._turn.reward = self._reward(TURN_REWARD) if self._turn.moves else None
        self._turns.append(self._turn)
        self._turn = _Turn()

    def final_reward(self) -> float | None:
        return self._reward(REWARD)

    def release(self) -> None:
        """Once nothing can read the instance any more."""
        if not (self.fault or self._is_copy):
            self.environment.idle.append(self.instance)

    @contextmanager
    def moving(self, tool: str, arguments: Mapping[str, Any]) -> Iterator[_Move]:
        if self.fault:
            raise RuntimeError(self.fault)
        self._turn.moves.append(move := _Move(tool, arguments))
        try:
            yield move
        except _REFUSALS as error:
            move.result = _describe(error)
            raise
        except BaseException as error:  # a time-out interrupts or cancels it
            self.fault = f"{tool}: {_describe(error) if isinstance(error, Exception) else 'it did not return'}"
            raise

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """So that a group's rollouts draw the same task, and a replay draws what its trunk drew."""
        states = random.getstate(), np.random.get_state()
        seed = crc32(ascii([self.seed, len(self._turns), len(self._turn.moves)]).encode())
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _reward(self, method: str) -> float | None:
        if method not in self.environment.methods:
            return None
        with self.seeded():
            given = self._ask(method, lambda: getattr(self.instance, method)())
        try:
            return None if given is None or not isfinite(given) else float(given)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{self.environment.name}.{method} returned {given!r:.80}. Return a number.") from None

    def _ask(self, what: str, work: Callable[[], Any], expected: tuple[type[Exception], ...] = ()) -> Any:
        try:
            return None if self.fault else run_within(work, self.environment.seconds)
        except expected:
            raise
        except Exception as error:
            self.fault = f"{what}: {_describe(error)}"
            return None

    def _copied(self, instance: Any) -> Any:
        try:
            return deepcopy(instance)
        except Exception as error:
            raise UserError(f"{self.environment.name} cannot be copied: {error}. Set `fork: replay`.") from error


def _describe(error: Exception) -> str:
    return "it did not return" if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"[:300]
