#!/usr/bin/env bash
# Installs the last commit in clean environments, at both ends of the versions that it allows,
# and tries its main uses outside the checkout.
set -euo pipefail
uv=$1 python=$2 checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" clone
cp clone/jobs/sample.jsonl clone/tests/install/*.py .
# Set from outside, these would hide an older Ray that never hears of the token a job gives it.
unset RAY_AUTH_MODE RAY_AUTH_TOKEN
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export UV_COMPILE_BYTECODE=1 UV_FIND_LINKS=${PIP_FIND_LINKS:+${PIP_FIND_LINKS// /,}}

echo "== The sdist's wheel, with the oldest dependencies that it allows"
"$uv" build --quiet --python "$python" --out-dir dist clone
"$uv" venv --quiet --seed --python "$python" oldest
"$uv" pip install --quiet --python oldest --resolution lowest-direct --requirement clone/pyproject.toml
# As in a trainer's environment, pip must leave torch, Ray and all else as it finds them.
oldest/bin/pip freeze >before.txt
oldest/bin/pip install --quiet dist/*.whl
oldest/bin/pip freeze --exclude ray-eval | diff before.txt -

echo "== pip, from git, with the newest"
"$uv" venv --quiet --seed --python "$python" newest
# uv fetches the dependencies, since it is much the faster.
"$uv" pip install --quiet --python newest --requirement clone/pyproject.toml ipykernel mypy nbclient
newest/bin/pip install --quiet --no-deps "git+file://$scratch/clone"
newest/bin/pip check
rm -rf clone

for environment in oldest newest; do
  echo "== The $environment:" \
    "$("$environment/bin/pip" freeze | grep -E '^(torch|ray|transformers|huggingface.hub)==' | xargs)"
  export XDG_CACHE_HOME=$scratch/$environment-cache
  "$environment/bin/ray-eval" init "$environment.yaml"
  "$environment/bin/ray-eval" run "$environment.yaml" --corpus sample.jsonl --json \
    --out "$environment-out" >"$environment.json"
  "$environment/bin/python" main_uses.py "$environment-uses" >"$environment-uses.json"
done
newest/bin/python same_figures.py oldest-uses.json newest-uses.json
newest/bin/python -m mypy --strict typed_use.py
PATH=$scratch/newest/bin:$PATH newest/bin/python notebook.py oldest.json newest.json
