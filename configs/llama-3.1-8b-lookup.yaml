# One engine, drafted by prompt lookup. Fits a 24 GB GPU. The model is gated, so set HF_TOKEN.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
runtime: tensorrt_llm
dtype: bfloat16
max_model_len: 8192
default_temperature: 0  # The checkpoint would sample with a top_p, under which these engines cannot draft.
speculative_config:
  - method: ngram
