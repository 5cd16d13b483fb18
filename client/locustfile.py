"""locust -f client/locustfile.py --host 127.0.0.1:8001    (gRPC; for HTTP, --host http://127.0.0.1:8000)

`--help` lists the options, and docs/tuning.md explains the figures.
"""

from specserve_client.load.users import StreamingUser

__all__ = ["StreamingUser"]
