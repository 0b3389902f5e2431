# yaml-language-server: $schema=job.schema.json
# The raw test split as one stream, with a sliding window. Its articles are those of WikiText-2's.
models: [openai-community/gpt2]
corpora: [wikitext-103]
protocols:
  - {name: hf, context: 1024, stride: 512}
