"""A stand-in for the hub on loopback, with the layouts of the real ones."""

import contextlib
import gzip
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import polars as pl
import yaml

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def card(**configs):
    listed = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()


def jsonl(*texts, **more):
    return "".join(json.dumps({"text": text, **more}) + "\n" for text in texts).encode()


def parquet(*texts):
    pl.DataFrame({"text": texts}).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


_WIKI = {
    f"wikitext-{size}-raw-v1": {s: f"wikitext-{size}-raw-v1/{s}-*" for s in ("train", "test")}
    for size in (2, 103)
}
_C4 = {s: f"en/c4-{s}.*.json.gz" for s in ("train", "validation")}
REPOSITORIES = {
    "Salesforce/wikitext": {"README.md": card(**_WIKI)}
    | {
        f"{config}/{split}-00000-of-00001.parquet": parquet("", f"{config} {split}")
        for config, splits in _WIKI.items()
        for split in splits
    },
    "allenai/c4": {"README.md": card(en=_C4, realnewslike={"train": "realnewslike/*"})}
    | {
        f"en/c4-{split}.0000{n}-of-00002.json.gz": gzip.compress(jsonl(f"{split} {n}", url="u"))
        for split in _C4
        for n in (1, 0)
    },
    "EleutherAI/pile_val_test": {
        f"{split}.jsonl": jsonl(split, meta={"pile_set_name": "ArXiv"}) for split in ("val", "test")
    },
    "baber/piqa": {
        f"data/{split}-00000-of-00001.jsonl": jsonl("", goal=split, sol1="a", sol2="b", label=1)
        for split in ("train", "validation")
    },
    "org/sharded": {f"data/{s}-00000-of-00001.parquet": parquet(s) for s in ("train", "test_sft")},
    "org/folders": {f"data/{s}/latest.jsonl": jsonl(s) for s in ("train", "dev")},
    "org/plain": {"README.md": b"No front matter.", "contest.jsonl": jsonl("contest")},
    "org/twice": {"test.jsonl": jsonl("a"), "data/test.parquet": parquet("a")},
    "org/slash": {
        "README.md": b"---\nconfigs: [{config_name: default, data_dir: en/}]\n---\n",
        "en/test.jsonl": jsonl("en"),
    },
    "org/adapter": {
        "adapter_config.json": b'{"base_model_name_or_path": "org/base"}',
        "adapter_model.safetensors": (2).to_bytes(8, "little") + b"{}",
    },
    "org/configured": {
        "config.json": b"{}",
        "adapter_config.json": b'{"base_model_name_or_path": "org/base"}',
        "adapter_model.safetensors": (2).to_bytes(8, "little") + b"{}",
    },
    "org/base": {"config.json": b"{}", "tokenizer_config.json": b"{}"},
    "org/script": {"script.py": b"raise SystemExit"},
}
TROUBLES = {}
"""The status with which to answer, by the end of the path."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = unquote(self.path).partition("?")
        found = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path
        )
        name, verb, revision, inner = found.groups() if found else [None] * 4
        commit = COMMITS.get(revision or "main", revision)
        if status := next((s for end, s in TROUBLES.items() if path.endswith(end)), None):
            return self._reply(status, {})
        if name not in REPOSITORIES:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = REPOSITORIES[name]
        if commit == COMMITS["v1"]:
            files = {n: content.replace(b'": "', b'": "old ') for n, content in files.items()}
        sums = {n: hashlib.sha1(content).hexdigest() for n, content in files.items()}
        if verb == "tree":
            rest = ".+" if "recursive=true" in query.lower() else "[^/]+"
            below = re.escape(f"{inner}/".lstrip("/")) + rest
            chosen = (n for n in files if re.fullmatch(below, n))
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": sums[n]} for n in chosen
            ]
            return self._reply(200, {}, json.dumps(tree).encode())
        if verb != "resolve":
            return self._reply(200, {}, json.dumps({"id": name, "sha": commit}).encode())
        if inner not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": sums[inner]}, files[inner])

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
