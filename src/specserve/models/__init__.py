"""Checkpoints: finding them, and reading their specs, tokenizers and weights. No forward pass."""
