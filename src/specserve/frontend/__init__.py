"""The frontend validates, tokenises and gates a request, and turns the answer's ids into text."""
