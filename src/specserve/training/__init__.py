"""`specserve train`: the target answers prompts, and heads learn from those answers."""
