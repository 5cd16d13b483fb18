"""Draft heads: small models that read their target's hidden states."""
