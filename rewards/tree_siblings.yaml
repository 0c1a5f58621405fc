# The final answer's reward, passed up a tree so that each step is compared with its siblings. Needs `tree`.
use: rlprm:OutcomeReward
credit: treerl      # or spo
weight: 1.0
