"""The native runtime: scheduler, KV cache blocks and the step."""
