# A sequence classifier's score for the prompt and the completion, as in TRL. Set `options.model`.
use: rlprm:ModelReward
weight: 1.0
