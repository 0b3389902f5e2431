"""Scores the sample in a real Jupyter kernel, on a Ray that the notebook starts itself.

The arguments are files of the command's results, which it must match.
"""

import sys

import nbclient
import nbformat

START_RAY = """
import contextlib, json, math, os, pathlib
import polars as pl, ray, ray_eval
from ray_eval.core.patching import environment
from ray_eval.executors.ray import session

home, stack = {"HOME": os.environ["HOME"]}, contextlib.ExitStack()
with environment(stack.enter_context(session.quiet_settings())):
    ray.init(address="local", include_dashboard=False, runtime_env={"env_vars": home})
"""
SCORE = """
frame = pl.read_ndjson("sample.jsonl")
results = ray_eval.run({
    "models": "HuggingFaceTB/SmolLM2-135M",
    "corpora": [frame, frame["text"].to_list()],
    "protocols": {"context": 1024},
})
assert ray.is_initialized()
others = [json.loads(pathlib.Path(file).read_bytes())[0]["nll"] for file in FILES]
print(sums := [*results["nll"], *others])
assert all(math.isclose(nll, sums[0], rel_tol=1e-5) for nll in sums)
"""
END = "ray.shutdown(); stack.close()"

if __name__ == "__main__":
    sources = f"FILES = {sys.argv[1:]}", START_RAY, SCORE, END
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook).execute()
    for output in notebook.cells[2].outputs:
        print(output.get("text") or output.data["text/plain"])
