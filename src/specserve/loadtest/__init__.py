"""`specserve loadtest`: the same traffic with speculation on and off, and the verdict on it."""
