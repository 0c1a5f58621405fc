# Supervised RL: the policy writes one step at a time, scored by its likeness to the gold step. Needs gold steps.
use: rlprm:ExpertStepReward
weight: 1.0
