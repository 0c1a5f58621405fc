# Step rewards from a language model that reasons before each verdict. Give it `prm.knowledge` to read, and
# `prm.judge.endpoint.url` to run it behind an OpenAI-compatible server.
prm:
  judge: {model: Qwen/Qwen2.5-7B-Instruct}
weight: 1.0
