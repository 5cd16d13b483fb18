# The default of `docker compose up gpu`. Fits a 24 GB GPU, and needs no token.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
runtime: tensorrt_llm
dtype: bfloat16
max_model_len: 8192
speculative_config:
  - method: ngram
  - method: draft_model
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_model_len: 8192
