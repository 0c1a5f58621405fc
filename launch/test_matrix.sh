#!/usr/bin/env bash
# Every method under every launch config, on two CPU ranks. launch/test.sh runs a part of it. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed]'
CUDA_VISIBLE_DEVICES= RLPRM_MATRIX=1 pytest tests/distributed "$@"
