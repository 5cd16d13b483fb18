"""Runs load tests. Only `users`, the locust file, imports locust."""

from specserve_client.errors import ClientError


class BadSetting(ClientError, ValueError):
    """An option or a prompt file keeps a load test from starting."""
