# GRPO on the arithmetic questions of TAT-QA (github.com/NExTplusplus/TAT-QA), sized for a CPU.
# Point it at your copy with `--data.train FILE --data.eval FILE`.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: report_grpo

data:
  train: TAT-QA/dataset_raw/tatqa_dataset_dev.json
  eval: TAT-QA/dataset_raw/tatqa_dataset_test_gold.json
  where: {answer_type: arithmetic}
# """
