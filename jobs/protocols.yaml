# yaml-language-server: $schema=job.schema.json
# Three ways to cut the same text, and sliding at three strides. The model is loaded once.
models:
  - HuggingFaceTB/SmolLM2-135M
corpora:
  - sample.jsonl
protocols:
  - {name: single-pass, context: 32}
  - {name: chunked, context: 32}
  - {name: sliding, context: 32, stride: [4, 8, 16]}
