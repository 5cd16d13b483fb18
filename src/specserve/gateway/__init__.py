"""An OpenAI-compatible API, as a client of `spec_decode`."""
