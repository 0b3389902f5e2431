# yaml-language-server: $schema=../job.schema.json
# Every checkpoint that train.py has saved, on text that it has seen and on text that it has not.
name: characters
models:
  - source: work/step-*.pt
    factory: char_model:load
corpora:
  - {source: work/training.jsonl, sample: 14}
  - work/held-out.jsonl
protocols:
  - {name: sliding, context: 64}
baselines: true
