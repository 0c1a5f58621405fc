# 1 for the right final answer, 0 otherwise.
use: rlprm:OutcomeReward
weight: 1.0
