# SmolLM2-135M with prompt lookup and the heads that were trained for it. Run it from the checkout's root.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
speculative_config:
  - {method: ngram}
  - {method: medusa, model: heads/smollm2-135m/medusa}
  - {method: eagle, model: heads/smollm2-135m/eagle}
  - {method: eagle3, model: heads/smollm2-135m/eagle3}
