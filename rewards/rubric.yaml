# The weighted share of criteria that a language model finds met. They come from `options.criteria`, and from each
# problem's `rubric` column. `options.endpoint.url` runs the judge behind an OpenAI-compatible server.
use: rlprm:RubricReward
options: {model: Qwen/Qwen2.5-7B-Instruct}
weight: 1.0
