"""The TensorRT-LLM runtime routes among engines and runs rounds of drafts, without knowing Triton."""
