import os
import re
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlprm import Search, calculator
from rlprm.tools.base import Tool, as_tools, is_stateless
from rlprm.tools.running import run_calls
from rlprm.types import Call, Query

POWER, BACKTRACKING = "9 ** 9 ** 9", "re.fullmatch('(a+)+', 'a' * 60 + 'b')"
LOG = []


def python(code: str) -> str:
    """Evaluates.

    Args:
        code: An expression.
    """
    try:
        return eval(code, {"re": re, "os": os, "time": time})
    except Exception:
        return "caught"


class Session:
    def __init__(self):
        self.history = []

    def python(self, code: str) -> str:
        """Evaluates, and remembers.

        Args:
            code: An expression.
        """
        self.history.append(code)
        return python(code)


def run(tool, *codes, seconds=0.3):
    calls = [(Query("?"), Call("python", {"code": code})) for code in codes]
    return [call.output for call in run_calls([(*each, as_tools([tool])) for each in calls], seconds)]


@pytest.mark.parametrize("code", [POWER, BACKTRACKING, "sum(range(10 ** 10))"])
def test_a_function_that_holds_the_lock_is_killed_and_the_next_call_is_answered(code):
    start = time.monotonic()
    assert run(python, "1", code, "2", seconds=1) == ["1", "error: timed out", "2"]
    assert time.monotonic() - start < 10


@pytest.mark.parametrize("code", [POWER, BACKTRACKING, "time.sleep(60)"])
def test_a_tool_with_state_is_interrupted_and_keeps_its_state(code):
    session, start, handler = Session(), time.monotonic(), signal.getsignal(signal.SIGALRM)
    assert run(session.python, "1", code, "2") == ["1", "error: timed out", "2"]
    assert session.history == ["1", code, "2"] and time.monotonic() - start < 10
    assert signal.getsignal(signal.SIGALRM) is handler


def test_a_crash_or_an_exit_is_only_the_calls_failure():
    outputs = run(python, "os._exit(1)", "os.sys.exit(7)", "3", seconds=10)
    assert outputs == ["error: the tool crashed", "error: 7", "3"]


def test_calls_from_another_thread_are_cut_off_too_and_keep_their_state():
    session = Session()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, python, POWER).result() == ["error: timed out"]
        assert pool.submit(run, session.python, "time.sleep(3)").result() == ["error: timed out"]
    assert session.history == ["time.sleep(3)"]


def test_an_endless_query_is_left_behind():
    database = sqlite3.connect(":memory:", check_same_thread=False)

    def python(code: str) -> str:
        """Queries.

        Args:
            code: SQL.
        """
        return database.execute(code).fetchone()

    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
    assert Tool(python).may_block  # or the call would never return
    assert run(python, "select 2", endless) == ["(2,)", "error: timed out"]
    database.interrupt()


def test_only_a_function_that_shares_nothing_with_the_program_leaves_its_process():
    count = 0

    def counts():
        nonlocal count
        count += 1

    def imports():
        import numpy

        return numpy.e

    sharing = [counts, imports, lambda: LOG.append(1), lambda: [torch.ones(1) for _ in "a"], lambda seen=[]: seen]
    assert not any(map(is_stateless, sharing))
    assert is_stateless(lambda: python(POWER))
    assert Tool(calculator).has_state and Search().has_state
