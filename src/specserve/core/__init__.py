"""Holds what every runtime shares. It imports neither torch nor numba."""
