# A quick first look: a 270 MB model, drafted by prompt lookup.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  - method: ngram
