"""Runs llguidance outside the engine's process: a zygote forks one worker for each guided request."""
