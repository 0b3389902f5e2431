"""All that a new GPU should be put through: `python -m benchmarks.gpu`, from the checkout.

It needs no network, no Ray and no vLLM. Each part runs even if the one before it has failed.
"""

import subprocess
import sys

TESTS = "tests/engines/test_on_gpu.py tests/engines/test_head.py tests/training/test_on_gpu.py"
PARTS = (
    "ray_eval check",
    f"pytest -q -rs {TESTS}",
    "benchmarks.gpu_workloads",
    "benchmarks.large_models",
)

if __name__ == "__main__":
    failed = [part for part in PARTS if subprocess.call([sys.executable, "-m", *part.split()])]
    sys.exit(f"These failed: {'; '.join(failed)}" if failed else 0)
