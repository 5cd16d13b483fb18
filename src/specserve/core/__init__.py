"""What every runtime shares. Numpy only."""
