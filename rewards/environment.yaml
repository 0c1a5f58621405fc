# The environment's `get_reward`, once for each episode. Needs `environment`.
use: rlprm:EnvironmentReward
weight: 1.0
