# The 70B over four 80 GB GPUs, drafted by the 8B on one of them. Both are gated, so set HF_TOKEN.
version: 1
model: meta-llama/Llama-3.1-70B-Instruct
runtime: tensorrt_llm
dtype: bfloat16
tensor_parallel_size: 4
max_model_len: 8192
default_temperature: 0  # The checkpoint would sample with a top_p, under which these engines cannot draft.
speculative_config:
  - method: ngram
  - method: draft_model
    model: meta-llama/Llama-3.1-8B-Instruct
    draft_tensor_parallel_size: 1
    max_model_len: 8192
