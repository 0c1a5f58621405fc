"""Datasets as problems: public formats in finance, medicine and maths, and plain questions with answers."""

from rlprm.tasks.readers.formats import read_problems
from rlprm.tasks.readers.plain import problem_from_row, problem_to_row

__all__ = ["problem_from_row", "problem_to_row", "read_problems"]
