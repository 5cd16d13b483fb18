"""The forward pass, written twice behind `base.Model`: in numba for CPUs, and in torch."""
