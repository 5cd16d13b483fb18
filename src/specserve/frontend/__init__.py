"""Text in, text out: validate, tokenise, gate, detokenise, stop strings."""
