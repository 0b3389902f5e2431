"""The other ways to get a perplexity. Each is loaded once, and can then score at any setting.

`score` gives the perplexity and the seconds that it took. A `trial` scores only a little.
"""

import json
import math
import os
import re
import subprocess
import time
from pathlib import Path


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def strided(ids, context, stride):
    """The windows of the Transformers guide, each with how many of its last tokens are scored."""
    held = 0
    for start in range(0, len(ids), stride):
        window = ids[start : start + context]
        yield window, min(start + len(window) - held, len(window) - 1)
        if (held := start + len(window)) == len(ids):
            return


def guide_loop(model, windows):
    """A window at a time, with labels that mask the context."""
    import torch  # here, so that llama-perplexity's process does not wait for it

    nll = 0
    for window, scored in windows:
        ids = torch.tensor([window], device=model.device)
        labels = ids.clone()
        labels[:, :-scored] = -100
        with torch.inference_mode():
            nll += model(ids, labels=labels, use_cache=False).loss.double() * scored
    return math.exp(nll / sum(scored for _, scored in windows))


def _texts(work):
    lines = Path(work["corpus"]).read_bytes().splitlines()
    return [json.loads(line)["text"] for line in lines][: work.get("max_documents")]


def _joined_windows(work):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(work["model"])("\n\n".join(_texts(work))).input_ids
    return list(strided(ids, work["context"], work["stride"]))[: work["max_windows"]]


class Guide:
    settings = ("sdpa", "eager")

    def __init__(self, work):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(work["model"], dtype="float32")
        self.model.to("cuda" if work["device"] == "gpu" else "cpu")
        self.windows = _joined_windows(work)
        self.trial_windows = 64 if work["device"] == "gpu" else 1
        guide_loop(self.model, [(self.windows[0][0][:16], 15)])

    def score(self, attention, trial=False):
        self.model.set_attn_implementation(attention)
        return timed(
            guide_loop, self.model, self.windows[: self.trial_windows] if trial else self.windows
        )


class Harness:
    def __init__(self, work):
        from lm_eval.models.huggingface import HFLM

        device = "cuda" if work["device"] == "gpu" else "cpu"
        self.model = HFLM(work["model"], dtype="float32", device=device, max_length=work["context"])
        self.texts = _texts(work)
        self.settings, self.trial_documents = work["batch_sizes"], work["trial_documents"]
        # Tokenizing counts as start-up, as it does for the others.
        self.model.tok_encode = {
            text: self.model.tok_encode(text) for text in [*self.texts, "Warm."]
        }.get
        self._nll(["Warm."])

    def score(self, batch_size, trial=False):
        self.model.batch_size_per_gpu = batch_size
        texts = self.texts[: self.trial_documents] if trial else self.texts
        nll, seconds = timed(self._nll, texts)
        return math.exp(nll / sum(len(self.model.tok_encode(text)) for text in texts)), seconds

    def _nll(self, texts):
        from lm_eval.api.instance import Instance

        requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
        return -sum(self.model.loglikelihood_rolling(requests, disable_tqdm=True))


class LlamaPerplexity:
    settings = ("-fa on", "-fa off", "-fa on -ub 2048", "-fa off -ub 2048")

    def __init__(self, work):
        self.work = work

    def score(self, flags, trial=False):
        work, threads = self.work, str(len(os.sched_getaffinity(0)))
        command = [work["program"], "-m", work["gguf"], "-f", work["corpus"], "-t", threads]
        command += ["-c", str(work["context"]), *flags.split()]
        command += ["--chunks", str(4 if trial else work["max_windows"])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        log = ""
        with subprocess.Popen(command, **pipes) as process:
            for line in process.stdout:
                log += line
                if "calculating perplexity over" in line:
                    began = time.perf_counter()
                if final := re.search(r"Final estimate: PPL = ([\d.]+)", line):
                    return float(final[1]), time.perf_counter() - began
        raise RuntimeError(log)


class PlainVllm:
    def __init__(self, work):
        from vllm import LLM

        on_gpu = work["device"] == "gpu"
        self.settings = (2048, 8192, 16384) if on_gpu else (1024, 2048)
        self.llm = LLM(
            work["model"],
            dtype="float32",
            max_model_len=work["context"] + 1,
            max_num_batched_tokens=max(self.settings),
            distributed_executor_backend="uni",
            enable_prefix_caching=False,
            enforce_eager=not on_gpu,
            gpu_memory_utilization=0.5,
            kv_cache_memory_bytes=None if on_gpu else 2**31,
        )
        self.windows = _joined_windows(work)
        self.trial_windows = 64 if on_gpu else 2
        self._loop([(self.windows[0][0][:16], 15)])

    def score(self, chunk, trial=False):
        self.llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = chunk
        return timed(self._loop, self.windows[: self.trial_windows] if trial else self.windows)

    def _loop(self, windows):
        from vllm import SamplingParams

        request = SamplingParams(
            prompt_logprobs=0, max_tokens=1, flat_logprobs=True, detokenize=False
        )
        prompts = [{"prompt_token_ids": window} for window, _ in windows]
        replies = self.llm.generate(prompts, request, use_tqdm=False)
        logprobs = [
            reply.prompt_logprobs.logprobs[start]
            for reply, (_, scored) in zip(replies, windows, strict=True)
            for start in reply.prompt_logprobs.start_indices[-scored:]
        ]
        return math.exp(-sum(logprobs) / len(logprobs))
