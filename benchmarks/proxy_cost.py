"""What the proxy costs one stream: its speed through a public port, over that through Triton's own socket.

    .venv/bin/python benchmarks/proxy_cost.py [--pairs N] [flags of `specserve serve`, but for the ports]

Both go to one server, in turns. Two servers would differ by a percent or two through their memory alone.
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

import psutil

from specserve.bench.run import time_in_turns, time_ratio
from specserve.bench.servers import serving
from specserve.triton.wire import RunFolder
from specserve_client import Client, Options

PROMPT = "Once upon a time"
REQUEST: Options = {"max_tokens": 96, "end_id": -1, "temperature": 0, "speculation": "off"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pairs", type=int, default=100)
    options, flags = parser.parse_known_args()
    with serving(flags) as served:
        commands = (each.cmdline() for each in psutil.Process(served.pid).children())
        folder = RunFolder(Path(next(words[-1] for words in commands if "specserve.proxy" in words)))
        body = json.dumps({"text_input": PROMPT, "stream": True, **REQUEST})
        curl = ["curl", "-fsN", "-d", body, f"http://{served.http}/v2/models/spec_decode/generate_stream"]
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        http = [partial(run, curl + more) for more in (["--unix-socket", str(folder.http_socket)], [])]
        grpc = [partial(Client(n).generate, PROMPT, **REQUEST) for n in (folder.grpc_address, served.grpc)]
        for name, jobs in ("gRPC", grpc), ("HTTP", http):
            seconds = time_in_turns(dict(enumerate(jobs)), options.pairs, 1)
            print(f"{name}: {time_ratio(*seconds.values())}", flush=True)
