# The final answer's reward, compared within each tree and across trees as in Tree-GRPO. Needs `tree`.
use: rlprm:OutcomeReward
credit: tree_grpo
weight: 1.0
