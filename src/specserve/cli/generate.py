"""`specserve generate`: the answer on standard output, and its reasoning and figures on standard error."""

import sys
from argparse import Namespace

from specserve.bench.timing import timed
from specserve_client import Client, Options, Response


def run(options: Namespace) -> int:
    prompt = options.prompt
    if prompt == "-":  # Bytes that are not UTF-8 are kept, so that the client refuses them by name.
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    inputs = {name: getattr(options, name) for name in Options.__annotations__ if name in options}
    with Client(options.url, timeout=options.timeout) as client:
        timing = timed(lambda: client.stream(prompt, chat=not options.raw, **inputs), _show)
    print(flush=True)
    answer = timing.answer
    method = f"{answer.draft_method} ({answer.gate_reason})" if answer.gate_reason else answer.draft_method
    speed = f", {timing.decode_tokens / timing.decode_seconds:.1f} tokens/s" if timing.decode_tokens else ""
    print(f"[{method}: {answer.tokens_per_pass:.2f} tokens per pass{speed}]", file=sys.stderr)
    return 0


def _show(chunk: Response) -> None:
    print(chunk.reasoning, end="", file=sys.stderr, flush=True)
    print(chunk.text, end="", flush=True)
