"""`specserve generate`: the answer on standard output, and one line about it on standard error."""

import sys
from argparse import Namespace

from specserve.bench.timing import timed
from specserve_client import Client


def run(options: Namespace) -> int:
    # As for an argument, bytes that are not UTF-8 are kept, and the client then refuses them by name.
    prompt = (
        sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        if options.prompt == "-"
        else options.prompt
    )
    with Client(options.url, timeout=options.timeout) as client:
        timing = timed(
            lambda: client.stream(
                prompt,
                chat=not options.raw,
                max_tokens=options.max_tokens,
                temperature=options.temperature,
                top_k=options.top_k,
                top_p=options.top_p,
                seed=options.seed,
                stop_words=options.stop,
                speculation=options.speculation,
                num_draft_tokens=options.num_draft_tokens,
            ),
            on_text=lambda text: print(text, end="", flush=True),
        )
    print(flush=True)
    answer = timing.answer
    method = f"{answer.draft_method} ({answer.gate_reason})" if answer.gate_reason else answer.draft_method
    speed = f", {timing.decode_tokens / timing.decode_seconds:.1f} tokens/s" if timing.decode_tokens else ""
    print(f"[{method}: {answer.tokens_per_pass:.2f} tokens per pass{speed}]", file=sys.stderr)
    return 0
