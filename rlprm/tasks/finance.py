"""The generator's finance problems, under the name that programs import them by."""

from rlprm.tasks.generated import FinanceSettings, Split, check_steps, generate_problems

__all__ = ["FinanceSettings", "Split", "check_steps", "generate_problems"]
