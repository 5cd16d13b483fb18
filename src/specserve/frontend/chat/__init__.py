"""Conversations with tools and reasoning: the prompt that shows them, and the answer's shape."""
