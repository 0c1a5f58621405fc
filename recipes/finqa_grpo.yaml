# GRPO on FinQA (github.com/czyssrs/FinQA), sized for a CPU.
# Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: report_grpo

data:
  train: FinQA/dataset/train.json
  eval: FinQA/dataset/test.json
  split_by: filing                 # FinQA's own splits share filings

warm_start: {examples: 192}        # its questions are more varied than TAT-QA's
# """
