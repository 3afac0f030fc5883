#!/usr/bin/env bash
# Runs the GPU checks with the torch and pytest of $PYTHON, or of python3. It needs no network.
set -uo pipefail
cd "$(dirname "$0")" || exit
python=${PYTHON:-python3}
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"$python" -m venv --without-pip "$venv" &&
    "$python" -m pip --python "$venv/bin/python" install --quiet --no-index --find-links wheels xspawn ||
    exit
"$python" -Pc 'import sys; print(*sys.path, sep="\n")' >"$(echo "$venv"/lib/python3*/site-packages)/outer.pth"
export PATH=$venv/bin:$PATH JUPYTER_PREFER_ENV_PATH=1 PYTHONPATH=$PWD/tests REAL_GPU=1
status=0
xspawn doctor
xspawn doctor --gpu || status=1
pytest=(python -m pytest -q -c /dev/null -p no:cacheprovider -W ignore::pytest.PytestUnknownMarkWarning -m gpu)
"${pytest[@]}" tests/suites/cuda.py tests/ranks/test_{launch,sharded}.py || status=1
# The cases' cold starts are marked soak, because CI has no time for them.
"${pytest[@]}" --soak tests/product/test_cases.py || status=1
python -m bench gpu_start --runs 3
exit $status
