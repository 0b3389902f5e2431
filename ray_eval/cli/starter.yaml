# yaml-language-server: $schema=job.schema.json
#
# Each model is scored on each corpus under each protocol. Paths are relative to this file.
# `ray-eval plan` says what would be scored, and `ray-eval run` scores what is not yet stored.

models:
  # A name on the hub with an optional @revision, a folder, a GGUF file, a bucket's URL or a glob.
  - source: HuggingFaceTB/SmolLM2-135M
    # name: baseline
    # engine_options: {tensor_parallel_size: 2}

corpora:
  # A file, folder or glob of text, JSON, CSV, TSV, Parquet or Arrow, perhaps compressed;
  # hf://datasets/OWNER/NAME; or one of wikitext-2, wikitext-103, c4 and pile.
  - source: wikitext-2
    # text_field: body
    # domain_field: meta.source
    # min_chars: 200
    # precision: 0.01  # Stop once perplexity is known to 1%.
    sample: 100  # Remove this line to score every document.

protocols:
  # Our own: sliding, chunked, single-pass, packed. Other tools': hf, gptq, llama-cpp, lm-eval, paloma.
  - name: sliding
    context: 1024
    stride: 512

# One score for several corpora, all tasks or all text:
# suites: {core: [arc-easy, piqa, lambada]}

# A folder, or an s3:// or gs:// URL.
out: ray-eval-out

# engine: auto  # vllm or torch
# dtype: auto  # float32, bfloat16 or float16
# executor: auto  # local or ray
# workers: 4
# baselines: true  # unigram, bigram, gzip, xz and zstd on the same text
# confidence: true  # entropy, top-1 accuracy and temperatures

# To compare the models with a reference, and get a verdict for each:
# gate:
#   reference: HuggingFaceTB/SmolLM2-135M
#   max_ppl_ratio: 1.02
#   max_kld: 0.05
