# A language model compares each group's whole answers. `form` is pointwise, all_pairs or knockout.
use: rlprm:RankerReward
options: {model: Qwen/Qwen2.5-7B-Instruct, form: pointwise, max_tokens: 512}
weight: 1.0
