"""Datasets as problems: public formats in finance, medicine and maths, and plain questions with answers."""

from rlprm.tasks.readers.plain import problem_from_row, problem_to_row
from rlprm.tasks.readers.sources import Reading, read_problems, read_source

__all__ = ["Reading", "problem_from_row", "problem_to_row", "read_problems", "read_source"]
