# yaml-language-server: $schema=job.schema.json
# Two tokenizers, so compare these models by bits per byte, not by perplexity.
models:
  - distilbert/distilgpt2
  - source: HuggingFaceTB/SmolLM2-135M
    name: smol
    dtype: float32
corpora:
  - source: sample.jsonl
    domain_field: domain
protocols:
  - {name: sliding, context: 64, stride: 16}
  - {name: packed, context: 512}
keep_tokens: true
