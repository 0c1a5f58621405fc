# 1 for the right final answer, 0 for a wrong one, and -0.5 for none: cut off, or with nothing to parse.
use: rlprm:OutcomeReward
weight: 1.0
