# GRPO on MedQA (github.com/jind11/MedQA) for a node of 8 GPUs, with Med-PRM's published checkpoint reading MedQuAD
# (github.com/abachaa/MedQuAD) or any documents. It has had only dry runs, and is not for clinical use.
# Med-PRM's paper runs no RL: the policy, the temperature and the PRM's input are its own, and the rest is Fin-PRM's.
# accelerate launch --config_file launch/zero3.yaml --num_processes 8 recipes/medqa_8b.yaml \
#     --rewards.med_prm.prm.public.system "RAG_SYSTEM_PROMPT, from github.com/eth-medical-ai-lab/Med-PRM"
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: meta-llama/Llama-3.1-8B-Instruct
lora: null

data:
  train: MedQA/questions/US/train.jsonl
  validation: 0.05
  eval: MedQA/questions/US/test.jsonl

system_prompt: 'Reason in steps that start "Step 1:", "Step 2:" and so on, then end with "Answer: " and the letter.'
steps: {split: numbered}

rewards:
  - outcome
  - name: med_prm
    prm:
      public: {layout: med_prm, model: dmis-lab/llama-3.1-medprm-reward-v1.0, max_tokens: 4096, documents: 32}
      knowledge: MedQuAD
      placement: {batch_tokens: 16384}

trainer:
  preset: grpo
  num_generations: 6
  per_device_train_batch_size: 6
  gradient_accumulation_steps: 4   # 32 problems an update, on 8 ranks
  learning_rate: 1.0e-6
  beta: 0.001
  temperature: 0.7
  max_completion_length: 1024
  per_device_eval_batch_size: 32
  eval_steps: 20
  save_steps: 20
# """
