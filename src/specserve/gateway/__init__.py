"""The gateway serves the APIs of OpenAI and Anthropic, as a client of `spec_decode`."""
