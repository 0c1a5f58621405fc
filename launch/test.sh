#!/usr/bin/env bash
# Installs the project and runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed]'
ruff check .
ruff format --check .
mypy
lint-imports
# Tiny models gain nothing from threads, so two workers take a core each.
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadgroup "$@"
