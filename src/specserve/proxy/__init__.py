"""The proxy serves the public ports. Triton listens only on private sockets, and gets what passes here."""
