# A frozen policy, steered by a process reward agent: `rlprm search recipes/fin_search.yaml`.
# The policy is the quick start's, before RL. The agent is trained first, and both are cached.
# The next line and the last make this file a Python script too, for `accelerate launch`. Edit between them.
launch: 0; import rlprm; rlprm.launch(__file__); r"""
extends: fin_grpo
rewards: [outcome]

search:
  methods: [greedy, majority, best_of_n, weighted_vote, agent]
  n: 16
  curve: []                        # [1, 2, 4, 8, 32, 64] draws accuracy against compute
  scorer:
    knowledge: data/finance/knowledge.jsonl
    agent: {threshold: 0}          # always search; `search.threshold` makes the agent's beam selective
    training:
      traces: 2400
      rename: 1                    # so that it goes by the knowledge base, and not by memory
      evidence: {calculator: true, named_cells: true, terms: 8}
# """
