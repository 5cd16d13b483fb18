"""`specserve tune`: bench and loadtest on a server of its own, and the configuration that follows."""
