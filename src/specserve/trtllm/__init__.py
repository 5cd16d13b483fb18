"""The TensorRT-LLM runtime: routing among engines, and the draft-and-verify loop. It does not know Triton."""
