#!/usr/bin/env bash
# The tests that launch/test.sh leaves out: those marked slow, and every method under every launch config on two CPU ranks.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed]'
CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 RLPRM_MATRIX=1 pytest -m slow "$@"
