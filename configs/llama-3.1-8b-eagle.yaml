# EAGLE for greedy requests, and prompt lookup for sampled ones. The target is held twice, so this needs an
# 80 GB GPU, or two of 40 GB. The model is gated, so set HF_TOKEN.
version: 1
model: meta-llama/Llama-3.1-8B-Instruct
runtime: tensorrt_llm
dtype: bfloat16
max_model_len: 8192
default_temperature: 0  # The checkpoint would sample with a top_p, under which these engines cannot draft.
speculative_config:
  - method: eagle
    model: yuhuili/EAGLE-LLaMA3.1-Instruct-8B
  - method: ngram
