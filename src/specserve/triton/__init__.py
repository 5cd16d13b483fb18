"""Holds all that knows Triton: tensors, the three Python models and the launcher."""
