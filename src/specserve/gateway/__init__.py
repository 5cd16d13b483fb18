"""The gateway serves an OpenAI-compatible API, as a client of `spec_decode`."""
