"""What makes the torch backend quick on a GPU: CUDA graphs, and kernels.

The kernels' language is Triton, which comes with PyTorch's CUDA build and is no relation to the server.
"""
