"""What the proxy costs one stream: decoding through a public port, over decoding through Triton's own socket.

    .venv/bin/python benchmarks/proxy_cost.py [--pairs N] [flags of `specserve serve`, but for the ports]

Both go to one server, in turns. Two servers would differ by a percent or two through their memory alone.
"""

import argparse
import json
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil

from specserve.triton.wire import RunFolder
from specserve_client import Client

PROMPT, TOKENS = "Once upon a time", 48

Stream = Callable[[], Iterator[object]]  # gives something for each step


def over_grpc(client: Client, speculation: str) -> Iterator[object]:
    return client.stream(PROMPT, max_tokens=TOKENS, end_id=-1, temperature=0, speculation=speculation)


def over_http(address: str | tuple[str, int], speculation: str) -> Iterator[object]:
    body = {"text_input": PROMPT, "max_tokens": TOKENS, "end_id": -1, "temperature": 0, "stream": True}
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
        connection.sock.connect(address)
        connection.request(
            "POST", "/v2/models/spec_decode/generate_stream", json.dumps(body | {"speculation": speculation})
        )
        yield from (line for line in connection.getresponse() if line.startswith(b"data:"))


def decode_seconds(stream: Stream) -> float:
    times = [time.perf_counter() for _ in stream()]
    return times[-1] - times[0]


def compare(name: str, direct: Stream, proxied: Stream, pairs: int) -> None:
    ratios = []
    for number in range(pairs + 1):
        seconds = {each: decode_seconds(each) for each in (direct, proxied)[:: (-1) ** number]}
        ratios.append(seconds[direct] / seconds[proxied])
    ratios = ratios[1:]  # The first pair warms up.
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(
        f"{name}: {statistics.geometric_mean(ratios):.3f}x, with a standard error of {error:.3f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--speculation", default="off")
    options, flags = parser.parse_known_args()
    with subprocess.Popen(
        [sys.executable, "-m", "specserve", "serve", *flags], stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout
            assert any(line.startswith(b"curl") for line in server.stdout)
            commands = (each.cmdline() for each in psutil.Process(server.pid).children())
            folder = RunFolder(Path(next(words[-1] for words in commands if "specserve.proxy" in words)))
            grpc = (
                partial(over_grpc, Client(url), options.speculation)
                for url in (folder.grpc_address, "127.0.0.1:8001")
            )
            compare("gRPC", next(grpc), next(grpc), options.pairs)
            addresses: list[str | tuple[str, int]] = [str(folder.http_socket), ("127.0.0.1", 8000)]
            http = (partial(over_http, address, options.speculation) for address in addresses)
            compare("HTTP", next(http), next(http), options.pairs)
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
