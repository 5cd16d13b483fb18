import os
import socket
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from support import ROOT, free_ports, wait_for


def test_the_web_page_cannot_send_the_key_to_another_host(tmp_path):
    (web, first, *_), log = free_ports(), tmp_path / "log"
    command = [sys.executable, "-m", "locust", "-f", ROOT / "client/locustfile.py", f"--logfile={log}"]
    command += [f"--host=127.0.0.1:{first}", "--web-host=127.0.0.1", f"--web-port={web}"]

    def swarm():
        form = {"user_count": 1, "spawn_rate": 1, "host": f"http://127.0.0.1:{other.getsockname()[1]}"}
        with suppress(OSError):
            opener = build_opener(ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{web}/swarm", urlencode(form).encode(), timeout=30)

    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "SPECSERVE_API_KEY": "key"}) as locust,
    ):
        try:
            wait_for(swarm)
            wait_for(lambda: b"ERROR" in log.read_bytes())
        finally:
            locust.kill()
        assert f"SPECSERVE_API_KEY is sent only to 127.0.0.1:{first}".encode() in log.read_bytes()
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
