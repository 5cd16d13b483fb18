"""The forward pass in PyTorch, for CUDA, for training, and as a check on the CPU kernels."""
