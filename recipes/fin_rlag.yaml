# RLAG: a policy learns the finance knowledge base, and is then asked about it with the book closed.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
model: HuggingFaceTB/SmolLM2-135M-Instruct
system_prompt: null

data:                              # each split has its own wording, and its own wrong options
  train: {source: data/finance/knowledge.jsonl, quiz: true}
  validation: {source: data/finance/knowledge.jsonl, quiz: true}
  eval: {source: data/finance/knowledge.jsonl, quiz: true}

rlag:
  knowledge: data/finance/knowledge.jsonl
  snippets: 1
  shards: 2
  passes: 2
  learning_rate: 5.0e-4            # for LoRA; at 2e-3 it learns nothing
# """
