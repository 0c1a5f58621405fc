"""Generated finance problems, with an exact answer key for every step."""

from rlprm.tasks.finance.checker import check_steps
from rlprm.tasks.finance.generator import FinanceSettings, Split, generate_problems

__all__ = ["FinanceSettings", "Split", "check_steps", "generate_problems"]
