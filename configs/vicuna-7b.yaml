# All four engines, with the models of NVIDIA's own examples. The target is held three times, so this needs
# an 80 GB GPU, or three of 24 GB. `auto` takes the first method that a request's options allow.
version: 1
model: lmsys/vicuna-7b-v1.3
runtime: tensorrt_llm
dtype: float16
max_model_len: 2048
chat_template: >-
  {{ bos_token }}A chat between a curious user and an artificial intelligence assistant. The assistant gives
  helpful, detailed, and polite answers to the user's questions.
  {% for message in messages %}{% if message.role == 'user' %}USER: {{ message.content }} {% else
  %}ASSISTANT: {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}{% if add_generation_prompt
  %}ASSISTANT:{% endif %}
speculative_config:
  - method: eagle
    model: yuhuili/EAGLE-Vicuna-7B-v1.3
  - method: medusa
    model: FasterDecoding/medusa-vicuna-7b-v1.3
  - method: ngram
  - method: draft_model
    model: double7/vicuna-68m
    max_model_len: 2048
