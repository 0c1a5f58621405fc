# GRPO with a grounded PRM on generated clinical calculations. It needs no dataset.
# The problems and the knowledge base are model-written, and NOT FOR CLINICAL USE.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo

data:
  train: medicine
  validation: {source: medicine, size: 96}
  eval: {source: medicine, size: 200}
  medicine:                        # single digits, which no patient has, but a 135M model can calculate with
    years: 1
    figures: digits
    formulas: [intake_per_kg, total_losses, proportional_pulse_pressure, ejection_fraction, static_compliance,
               atherogenic_coefficient, albumin_to_globulin_ratio]

rewards:
  - outcome
  - preset: grounded_prm
    credit: survivor
    weight: 3
    prm:
      knowledge: data/medicine/knowledge.jsonl
      training: {evidence: {calculator: true}}
# """
