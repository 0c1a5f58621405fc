# 1 for each tool call that ran and fed the rollout's own answer. Needs `tools`, and no gold.
use: rlprm:UsefulCallReward
credit: toolpo      # or per_call
weight: 1.0
