# SPRM: a head on the policy learns to score steps from outcomes alone.
use: rlprm:SprmReward
weight: 0.0   # as published, its scores are for search and not for RL; raise this to give credit by them too
