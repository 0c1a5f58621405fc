# Sourced by the other scripts, in the repository's root. Makes .venv, installs "$1" there, and activates it.
if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlprm needs Python 3.11 or newer; set PYTHON to one.")'
    "${PYTHON:-python3}" -m venv .venv
fi
source .venv/bin/activate
echo "Installing $1 into .venv" >&2
# Most installed modules are never imported, so each is compiled on its first use, and then kept.
unset PYTHONDONTWRITEBYTECODE
# torch goes first: DeepSpeed's build looks for it.
pip install --quiet --no-compile --constraint constraints.txt torch >&2
pip install --quiet --no-compile --constraint constraints.txt --editable "$1" >&2
