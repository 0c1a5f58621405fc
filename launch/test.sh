#!/usr/bin/env bash
# Installs the project and runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source launch/setup.sh '.[dev,deepspeed]'
ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
