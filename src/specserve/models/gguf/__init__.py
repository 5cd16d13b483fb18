"""GGUF models. Each is described once by a small ordinary checkpoint, whose weights stay in the file."""
