# Does a learnt PRM beat outcome rewards on long problems? `rlprm ablate recipes/fin_long_ablation.yaml`
# It takes about 200 minutes of one CPU core. docs/results.md has the results.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_long_grpo

data: {validation: null}

ablation:
  seeds: [0, 1, 2, 3, 4, 5]
  primary: [grounded_prm, outcome]
  slices: [step_count]
  arms:
    outcome: {rewards: [outcome], trainer.learning_rate: 3.0e-5}
    grounded_prm: {}
# """
