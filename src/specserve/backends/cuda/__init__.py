"""What makes the torch backend quick on a GPU: attention over the paged cache, and CUDA graphs."""
