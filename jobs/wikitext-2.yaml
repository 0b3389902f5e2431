# yaml-language-server: $schema=job.schema.json
# The settings of the Transformers perplexity guide. The first gives gpt2's published 29.94.
# Papers on quantization use {name: gptq, context: 2048} instead.
models: [openai-community/gpt2]
corpora: [wikitext-2]
protocols:
  - {name: hf, context: 1024, stride: 1024}
  - {name: hf, context: 1024, stride: 512}
