"""Trains a small Llama on Python's own help pages, and scores it as it goes.

pip install 'ray-eval[tensorboard]' && python jobs/training/train.py
"""

import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

import ray_eval

CONTEXT, VOCABULARY, STEPS, END = 64, 512, 200, "<|endoftext|>"


def tokenizer_of(pages):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(pages, VOCABULARY, special_tokens=[END], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained, eos_token=END)


def stream_of(pages, tokenizer):
    return [token for ids in tokenizer(pages).input_ids for token in (*ids, tokenizer.eos_token_id)]


def main(work):
    pages = sorted(set(topics.values()))
    held_out, training = pages[::6], [page for n, page in enumerate(pages) if n % 6]
    tokenizer = tokenizer_of(training)
    work.mkdir(exist_ok=True)
    np.array(stream_of(held_out, tokenizer), np.uint16).tofile(work / "val.bin")  # as nanoGPT does
    blocks = torch.tensor(stream_of(training, tokenizer)).unfold(0, CONTEXT, CONTEXT)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # more would only wait for each other, on so small a model
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    settings = {"max_steps": STEPS, "learning_rate": 5e-3, "per_device_train_batch_size": 16}
    trainer = Trainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape)),
        TrainingArguments(work, save_strategy="no", dataloader_pin_memory=False, **settings),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in blocks],
    )

    out = work / "results"
    corpus = {"source": work / "val.bin", "token_dtype": "uint16"}
    evaluator = ray_eval.Evaluator(corpus, tokenizer, out=out, series="tiny", track="tensorboard")
    trainer.add_callback(evaluator.for_transformers(every=25))
    trainer.train()

    curve = ray_eval.open(out).latest.select("step", "ppl", "bpb", "bpb_low", "bpb_high")
    print(curve.sort("step").collect())
    subprocess.run([sys.executable, "-m", "ray_eval", "report", "--out", out], check=True)
    print(f"The curve is also in: tensorboard --logdir {out / 'tensorboard'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "work")
