"""Generated table problems in finance, medicine and maths, with an exact answer key for every step."""

from rlprm.tasks.generated.checker import check_steps
from rlprm.tasks.generated.generator import (
    FinanceSettings,
    GeneratorSettings,
    MathsSettings,
    MedicineSettings,
    Split,
    generate_problems,
)

__all__ = [
    "FinanceSettings", "GeneratorSettings", "MathsSettings", "MedicineSettings", "Split", "check_steps",
    "generate_problems",
]  # fmt: skip
