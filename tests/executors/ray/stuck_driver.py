"""Starts a private Ray, writes its folder and some process ids to a file, and waits."""

import os
import subprocess
import sys
import time

import ray

from ray_eval.core.files import Location
from ray_eval.executors.ray import session


@ray.remote
def start_orphan():
    script = "sleep 600 >/dev/null & echo $!"
    orphan = subprocess.check_output(["sh", "-c", script], start_new_session=True)
    return os.environ["RAY_TMPDIR"], os.getpid(), int(orphan)


if __name__ == "__main__":
    init = ray.init
    bystanders = []

    def init_beside_another_program(**arguments):
        # Another thread of the user's might start one just now, with Ray's settings inherited.
        bystanders.append(subprocess.Popen(["sleep", "600"]).pid)
        return init(**arguments)

    ray.init = init_beside_another_program
    with session.connected(None, patience=600):
        facts = [*ray.get(start_orphan.remote()), bystanders[0]]
        Location(sys.argv[1]).write(" ".join(map(str, facts)).encode())
        time.sleep(600)
