#!/usr/bin/env bash
# Installs the project and runs every check but the slow tests, which launch/test_matrix.sh runs.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed]'
ruff check .
ruff format --check .
mypy
lint-imports
# Tiny models gain nothing from threads, so two workers take a core each.
# A file stays on one worker, so that its fixtures are built once.
OMP_NUM_THREADS=1 pytest -m "not slow" --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
