# The environment's `get_turn_reward`, which reaches that turn's tokens. Needs `environment`.
use: rlprm:TurnReward
credit: per_turn
weight: 1.0
