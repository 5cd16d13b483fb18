"""When and how much to draft. Plain Python, no tensors."""
