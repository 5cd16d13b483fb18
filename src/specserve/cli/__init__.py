"""The `specserve` command."""
