# 1 for each tool call that comes to a result of the gold derivation. Needs `tools`, and gold steps or calls.
use: rlprm:ReferenceCallReward
credit: toolpo      # or per_call
weight: 1.0
