"""`specserve bench`: prompts, interleaved runs, and their report."""
