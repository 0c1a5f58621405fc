# The generator's answer key as a step reward: a ceiling for experiments. Needs generated problems.
use: rlprm.rewards.controls:ExactStepReward
credit: survivor
weight: 1.0
