import os
import sys

from ray_eval.cli.main import app


def main() -> None:
    # pyarrow takes paths for UTF-8 whatever the locale, so Python and the workers must too.
    if sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    app(prog_name="ray-eval")


if __name__ == "__main__":
    main()
