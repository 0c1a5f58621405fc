"""Datasets as problems: FinQA, TAT-QA, GSM8K, MuSiQue, HotpotQA and plain questions with answers."""

from rlprm.tasks.readers.formats import read_problems
from rlprm.tasks.readers.plain import problem_from_row, problem_to_row

__all__ = ["problem_from_row", "problem_to_row", "read_problems"]
