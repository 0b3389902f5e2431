# yaml-language-server: $schema=job.schema.json
# A fleet to watch every night. Put in your own places, and give it a schedule: docs/fleets.md.
models:
  # Each run is a series. Checkpoints that are still being written wait for the next night.
  - source: s3://my-bucket/runs/*/checkpoint-*
    every: 1000
    tags: [pretraining]
  # LoRA adapters, each held against the model that it tunes.
  - source: s3://my-bucket/adapters/*
    base: HuggingFaceTB/SmolLM2-135M
    baseline: production
  - {source: HuggingFaceTB/SmolLM2-135M, name: production}
  - {source: EleutherAI/pythia-70m, revisions: ["step*"], every: 20000}
corpora:
  - source: s3://my-bucket/held-out/*.jsonl.zst
    domain_from: file
protocols:
  - {name: sliding, context: 2048}
watch:
  min_change: 0.01
  fail_on_regression: true
  webhook_env: SLACK_WEBHOOK_URL
out: s3://my-bucket/ray-eval
