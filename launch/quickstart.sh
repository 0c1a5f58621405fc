#!/usr/bin/env bash
# Installs the project and trains the finance policy. Arguments override the recipe, as in `--seed 1`.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh .
accelerate launch recipes/fin_grpo.yaml "$@"
