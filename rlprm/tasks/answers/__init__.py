"""Finds a response's final answer and checks it against gold, strictly enough to serve as a reward."""

from rlprm.tasks.answers.checker import Grade, extract_answer, grade, names_options
from rlprm.tasks.answers.settings import CheckerSettings

__all__ = ["CheckerSettings", "Grade", "extract_answer", "grade", "names_options"]
