import importlib.util
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.browser import CHROMIUM

REPOSITORY = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Cloud clients ask a metadata address for whatever they are not given.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Ray's workers import the stand-in engines from here.
os.environ["PYTHONPATH"] = str(REPOSITORY)

# What is printed must not depend on the terminal that the tests are run from.
os.environ["TERM"] = "xterm"
for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
    os.environ.pop(name, None)

# Two lanes of tests share the cores, so torch's idle threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm") and not os.environ.get("CI"),
    reason="vLLM is not installed; `make test` installs it",
)
needs_chromium = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share a Ray or a vLLM, and so a lane. Lanes take the next when free."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(Path(item.nodeid.split("::")[0]).parts[1]))
    items.sort(key=lambda item: not item.nodeid.startswith("tests/executors/"))  # the longest


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' files out of the user's cache, and shares the user's downloads."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(cache / "vllm"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def reference_corpora():
    folder = Path(os.environ.get("RAY_EVAL_TEST_DATA", "absent"))
    if not (folder / "udhr-13-scripts.jsonl").exists():
        pytest.skip("the reference corpora are absent; see docs/validation.md")
    return folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny random Llama with a limit of 32 tokens, whose byte tokenizer adds BOS."""
    from tests.support import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", tiny.byte_tokenizer("adds-bos"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """A tiny random GPT-2, which has no position past its limit, and a tokenizer with EOS alone."""
    from tests.support import tiny

    return tiny.save(tmp_path_factory.mktemp("gpt2"), "gpt2", tiny.byte_tokenizer("eos"))


@pytest.fixture
def webhook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/hush-hush")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
