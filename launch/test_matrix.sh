#!/usr/bin/env bash
# The tests that launch/test.sh leaves out: those marked slow, and every method under every launch config on two CPU ranks.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed,quantize]'
# The vLLM extra must resolve with the pinned versions. uv reads only metadata, where pip would download gigabytes.
pip install --quiet --constraint constraints.txt uv openenv
uv pip compile --quiet pyproject.toml --all-extras --constraints constraints.txt > /dev/null
CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 RLPRM_MATRIX=1 pytest -m slow "$@"
