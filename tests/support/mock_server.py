"""A server in vLLM's words, for faults that a real one does not have on demand.

tests/servers/test_real_servers.py has the real ones.
"""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
import torch

from tests.support import chat_templates, tiny

LIMIT = 160
TOKENIZER = tiny.byte_tokenizer("adds-bos")
TOKENIZER.chat_template = chat_templates.CHATML


def bigram(folder):
    """Saves a Llama whose layers add nothing, and returns its log-probs after each token."""
    model = tiny.model("llama", max_position_embeddings=LIMIT)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    with torch.no_grad():
        return (
            model(torch.arange(len(TOKENIZER))[:, None])
            .logits[:, 0]
            .double()
            .log_softmax(1)
            .numpy()
        )


def normalized(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def noisy(table, scale, seed=0):
    """Its KLD from the table is about half the square of the scale."""
    return normalized(table + np.random.default_rng(seed).normal(0, scale, table.shape))


class Reply(NamedTuple):
    status: int
    body: object = "no"
    headers: tuple = ()


class MockServer:
    """`before` may change a request or give the reply, and `after` may change the answer."""

    def __init__(self, table, root):
        self.table = table
        self.models = [{"id": "served", "root": str(root), "max_model_len": LIMIT}]
        self.template = TOKENIZER.chat_template
        self.version = "mock-1"
        self.key = None
        self.before = lambda request: None
        self.after = lambda request, answer: None
        self.drawn_from = lambda logprobs: logprobs
        self.requests = []
        self.headers = []
        self.most_at_once = 0
        self._at_once = 0
        self._lock = threading.Lock()

    def logprobs(self, ids):
        return self.table[ids]

    def sent(self, longer_than=25):
        """The prompts that are no probes."""
        prompts = (request.get("prompt") for request in self.requests)
        return [tuple(one) for one in prompts if isinstance(one, list) and len(one) > longer_than]

    def reply(self, path, request, headers):
        with self._lock:
            self.requests.append(request)
            self.headers.append(headers)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            return self._reply(path, request, headers)
        finally:
            with self._lock:
                self._at_once -= 1

    def _reply(self, path, request, headers):
        if self.key and headers.get("Authorization") != f"Bearer {self.key}":
            return Reply(401, {"error": f"{headers.get('Authorization')} is wrong"})
        early = self.before(request)
        if early:
            return early
        if path == "/v1/models":
            return Reply(200, {"data": self.models})
        if path == "/v1/chat/completions":
            text = TOKENIZER.apply_chat_template(
                request["messages"],
                chat_template=self.template,
                add_generation_prompt=True,
                tokenize=False,
            )
            return Reply(
                200, {"prompt_token_ids": TOKENIZER.encode(text, add_special_tokens=False)}
            )
        if path != "/v1/completions" or request["model"] not in [m["id"] for m in self.models]:
            return Reply(404)
        prompt = request["prompt"]
        ids = (
            TOKENIZER.encode(prompt, add_special_tokens=False)
            if isinstance(prompt, str)
            else prompt
        )
        if len(ids) + request["max_tokens"] > LIMIT:
            return Reply(400, {"error": {"message": "too long"}})
        answer = self._completion(list(ids), request)
        self.after(request, answer)
        return Reply(200, answer)

    def _completion(self, ids, request):
        draw = np.random.default_rng(request.get("seed", 0))
        length = len(ids)
        for _ in range(request["max_tokens"]):
            last = self.logprobs(ids)[-1]
            noise = draw.gumbel(size=len(last)) if request["temperature"] else 0
            ids.append(int(np.argmax(self.drawn_from(last) + noise)))
            if ids[-1] == TOKENIZER.eos_token_id:
                break
        first = 0 if request.get("echo") else length
        choice = {"text": TOKENIZER.decode(ids[first:])}
        if "logprobs" in request:
            choice["logprobs"] = self._logprobs(ids, first, length, request)
        if request.get("return_token_ids"):
            choice |= {"prompt_token_ids": ids[:length], "token_ids": ids[length:]}
        usage = {"prompt_tokens": length, "completion_tokens": len(ids) - length}
        return {"choices": [choice], "usage": usage, "system_fingerprint": self.version}

    def _logprobs(self, ids, first, length, request):
        def name(token):
            return f"token_id:{token}" if request.get("return_tokens_as_token_ids") else chr(token)

        values, tops = [None], [None]
        for place, row in enumerate(self.logprobs(ids[:-1]), 1):
            listed = np.argsort(-row)[: request["logprobs"]]
            if place >= length:
                listed = request.get("logprob_token_ids", listed)
            values.append(row[ids[place]])
            tops.append({name(token): row[token] for token in [ids[place], *listed]})
        names = list(map(name, ids))
        return {
            "tokens": names[first:],
            "token_logprobs": values[first:],
            "top_logprobs": tops[first:],
        }


@contextlib.contextmanager
def listening(server):
    """Gives it a `url`. A reply with the status 0 drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, body, headers = server.reply(self.path, request, dict(self.headers))
            if not status:
                self.close_connection = True
                return
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header in [*headers, ("Content-Length", len(content))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128  # Beyond the default of 5, a client must try to connect again.

    with Listener(("127.0.0.1", 0), Handler) as http:
        server.url = f"http://127.0.0.1:{http.server_port}/v1"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield server
        http.shutdown()


def without_echo(request):
    request.pop("echo", None)


def without_extensions(request):
    """Refuses them, as OpenAI's own API does."""
    return Reply(400) if "return_token_ids" in request else None
