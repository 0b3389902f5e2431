#!/usr/bin/env bash
# Installs the last commit in clean environments, and runs the main job outside the checkout.
set -euo pipefail
uv=$1 python=$2 checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" clone
cp clone/jobs/sample.jsonl clone/tests/install/*.py .
export UV_COMPILE_BYTECODE=1 UV_FIND_LINKS=${PIP_FIND_LINKS:+${PIP_FIND_LINKS// /,}}

echo "== The sdist's wheel, with the oldest dependencies that it allows"
"$uv" build --quiet --python "$python" --out-dir dist clone
"$uv" venv --quiet --python "$python" oldest
"$uv" pip install --quiet --python oldest --resolution lowest-direct --requirement clone/pyproject.toml
"$uv" pip install --quiet --python oldest --no-deps dist/*.whl

echo "== pip, from git, with the newest"
"$uv" venv --quiet --seed --python "$python" newest
# uv fetches the dependencies, since it is much the faster.
"$uv" pip install --quiet --python newest --requirement clone/pyproject.toml ipykernel mypy nbclient
newest/bin/pip install --quiet "git+file://$scratch/clone"
rm -rf clone

for environment in oldest newest; do
  "$environment/bin/ray-eval" init "$environment.yaml"
  XDG_CACHE_HOME=$scratch/$environment-cache HF_HOME=${HF_HOME:-$HOME/.cache/huggingface} \
    "$environment/bin/ray-eval" run "$environment.yaml" --corpus sample.jsonl --json \
    --out "$environment-out" >"$environment.json"
done
newest/bin/python -m mypy --strict typed_use.py
PATH=$scratch/newest/bin:$PATH newest/bin/python notebook.py oldest.json newest.json
