# On-policy distillation: each token gains as far as a teacher finds it likelier than the policy did.
# Set `options.model` to a model with the policy's tokenizer.
use: rlprm:TeacherReward
weight: 1.0
