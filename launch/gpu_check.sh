#!/usr/bin/env bash
# A preflight of a few minutes on random weights. It downloads and installs nothing, and says what it skips.
set -euo pipefail
cd "$(dirname "$0")/.."
if [ -z "${VIRTUAL_ENV:-}" ] && [ -x .venv/bin/python ]; then source .venv/bin/activate; fi
export RLPRM_FAST_GPU="${RLPRM_FAST_GPU:-1}" HF_HUB_OFFLINE=1 WANDB_MODE=disabled PYTHONPATH="$PWD:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}"
exec python3 benchmarks/preflight.py "$@"
