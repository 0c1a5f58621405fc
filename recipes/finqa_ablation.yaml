# The study of fin_ablation on FinQA (github.com/czyssrs/FinQA), with a 7B policy on a node of 8 GPUs. One command labels,
# trains the PRMs, audits, ablates and reports. It has run only at tiny size: add --pilot to project its GPU-hours.
#     rlprm ablate recipes/finqa_ablation.yaml --config_file launch/zero3.yaml --devices 0,1,2,3,4,5,6,7
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: finqa_7b

budget: {tokens: 4000000, validations: 5}
trainer: {lr_scheduler_type: linear}

rewards:
  - &outcome {preset: outcome, options: {optional_scale: true}}
  - preset: grounded_prm
    credit: survivor
    prm:                           # with no warm start, every seed labels the same policy and shares this PRM
      labels: {method: monte_carlo, problems: 3000, samples: 2}
      training:
        {backbone: Qwen/Qwen3-8B, lora: {r: 16}, epochs: 3, batch_size: 8, max_tokens: 8192,
         evidence: {report: 3, calculator: true}}
      placement: {batch_tokens: 16384}

audit: {problems: 128, completions: 8, sprm_problems: 256}

ablation:
  seeds: [0, 1, 2]
  baseline: outcome
  primary: [grounded_prm, tree_siblings]
  tuning: {seed: 100, share: 0.25, grid: {trainer.learning_rate: [5.0e-7, 2.0e-6]}}
  arms:
    outcome:
      seeds: [0, 1, 2, 3, 4]
      rewards: [*outcome]
    tree_siblings:
      seeds: [0, 1, 2, 3, 4]
      rewards: [{preset: tree_siblings, options: {optional_scale: true}}]
      tree: {chains: 2, forks: 2, choose: entropy}
      trainer: {num_generations: 10, per_device_train_batch_size: 10}
    grounded_prm:
      seeds: [0, 1, 2, 3, 4]

    judge:
      rewards: [*outcome, {preset: judge, credit: survivor}]
    sprm:
      rewards: [*outcome, {preset: sprm, weight: 1}]
    expert_steps:
      rewards: [{preset: expert_step, options: {rounds: 40}}, *outcome]
    ppo:
      trainer.preset: ppo
# """
