# 1 for each tool call that ran and fed the rollout's own answer. Needs `tools`, and no gold.
use: rlprm:UsefulCallReward
credit: per_call    # toolpo would pay for splitting a calculation into many calls
weight: 1.0
