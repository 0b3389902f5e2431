"""What a user would write instead: MODEL on the short documents of FILE, one at a time."""

import json
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    name, file = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    nll = tokens = 0
    with torch.inference_mode():
        for line in Path(file).read_bytes().splitlines():
            own = tokenizer(json.loads(line)["text"]).input_ids
            ids = torch.tensor([[tokenizer.bos_token_id, *own]])
            nll += model(ids, labels=ids, use_cache=False).loss.item() * len(own)
            tokens += len(own)
    print(math.exp(nll / tokens))
