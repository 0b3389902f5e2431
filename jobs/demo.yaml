# yaml-language-server: $schema=job.schema.json
# What `make demo` runs: two small models on 27 short documents of prose, code and German.
models:
  - HuggingFaceTB/SmolLM2-135M
  - distilbert/distilgpt2
corpora:
  - source: sample.jsonl
    domain_field: domain
protocols:
  - name: sliding
    context: 64  # the documents are short; leave this out for real text
baselines: true
confidence: true
keep_tokens: true
