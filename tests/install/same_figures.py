"""Checks that two environments agree on each use, and that all ways to score one text agree."""

import json
import math
import sys
from pathlib import Path

oldest, newest = (json.loads(Path(file).read_bytes()) for file in sys.argv[1:])
for use in oldest:
    print(f"{use:10} {oldest[use]:14.6f} {newest[use]:14.6f}")
    assert math.isclose(oldest[use], newest[use], rel_tol=1e-4), use
for use in "ray", "evaluator":
    assert math.isclose(newest[use], newest["local"], rel_tol=1e-4), use
