# What `specserve serve` does with no flags, written out as a starting point.
version: 1
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
speculative_config:
  - method: ngram
    num_speculative_tokens: -1   # chosen anew at every step
    prompt_lookup_min: 1
    prompt_lookup_max: 4
  - method: suffix               # drafts from a client's earlier answers too
  - method: draft_model
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    num_speculative_tokens: -1
    disable_by_batch_size: 8     # no drafting while more requests than this are decoding
    max_temperature: 1.0         # drafts only below this
