"""The CPU backend: a whole forward pass in one compiled call."""
