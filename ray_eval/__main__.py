import gc
import os
import sys
import warnings

from ray_eval.cli.main import app
from ray_eval.core.errors import printable
from ray_eval.core.machine import collect_garbage_rarely
from ray_eval.core.patching import exit_on_sigterm


def main() -> None:
    # pyarrow takes paths for UTF-8 whatever the locale, so Python and the workers must too.
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {printable(str(message))}\n"
    collect_garbage_rarely()
    exit_on_sigterm()
    try:
        app(prog_name="ray-eval")
    finally:
        # Python would spend a second on its way out, going through torch's objects. Triton, though,
        # prints a page about leaks if its own are left uncollected.
        if "triton" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    main()
