# yaml-language-server: $schema=job.schema.json
# The part of the validation split that GPTQ's "c4-new" scores. That code joins documents by a
# space, and the gptq protocol by a blank line, so the figure is close to theirs but not the same.
models: [HuggingFaceTB/SmolLM2-135M]
corpora:
  - {source: c4, max_documents: 1100}
protocols:
  - {name: gptq, context: 2048, max_windows: 256}
