# yaml-language-server: $schema=job.schema.json
# What a longer context buys. The corpus is tokenized once, and the model loaded once.
models:
  - HuggingFaceTB/SmolLM2-135M
corpora:
  - sample.jsonl
protocols:
  - name: sliding
    context: [8, 16, 32, 64, 128]  # for long documents, try [256, 1024, 4096]
