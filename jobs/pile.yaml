# yaml-language-server: $schema=job.schema.json
# As in The Pile's paper: each document apart, at the model's full context, in bits per byte by
# component. The validation split has some 300 million tokens; on a CPU, set sample_per_domain.
models: [EleutherAI/pythia-70m]
corpora:
  - source: pile
    # split: test
    # sample_per_domain: 20
protocols:
  - {name: lm-eval, context: 2048}
