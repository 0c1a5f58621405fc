# Step rewards from a small PRM that reads passages retrieved from a knowledge base and the problem's report.
# It is trained on the training problems' gold steps, with planted errors, and cached.
prm:
  knowledge: data/finance/knowledge.jsonl
weight: 1.0
