"""Decode speed when a client asks again for a file, with one change. Needs a running server.

.venv/bin/python benchmarks/again.py
"""

import uuid
from functools import partial

from specserve.bench.timing import timed
from specserve_client import Client, Options
from specserve_client.load.traffic import NEUTRAL
from specserve_client.messages import Message, Prompt

# Each is a request for a file, a name in it, and the name that it is to have the second time.
FILES = [
    ("Write a Python class Basket with the methods add, remove, count, clear and total.", "Basket", "Cart"),
    ("Write a Python class Ledger with deposit, withdraw, transfer and a history.", "Ledger", "Account"),
    ("Write a JavaScript class Queue with enqueue, dequeue, peek, size and clear.", "Queue", "Line"),
]
CHAT: Options = {**NEUTRAL, "temperature": 0, "chat": True, "max_tokens": 256}
CODE_ONLY = " Reply with the code only."


def main() -> None:
    seconds = {(kind, method): 0.0 for kind in ("same chat", "new chat") for method in ("off", "auto")}
    with Client() as client:
        for number, (request, old, new) in enumerate(FILES):
            for kind in ("same chat", "new chat"):
                scope: Options = {**CHAT, "cache_salt": uuid.uuid4().hex}
                written = client.generate(request + CODE_ONLY, **scope).text
                turns: list[Message] = [
                    {"role": "user", "content": request + CODE_ONLY},
                    {"role": "assistant", "content": written},
                    {"role": "user", "content": f"Write it again, with {old} named {new}."},
                ]
                prompt: Prompt = turns if kind == "same chat" else request.replace(old, new) + CODE_ONLY
                # `off` has a scope of its own, or `auto` could find this very answer.
                arms: dict[str, Options] = {"off": {**CHAT, "speculation": "off"}, "auto": scope}
                answers = set()
                for method in sorted(arms, reverse=number % 2 == 1):
                    timing = timed(partial(client.stream, prompt, **arms[method]))
                    seconds[kind, method] += timing.decode_seconds
                    answers.add(timing.answer.token_ids)
                    print(new, kind, method, timing.decode_tokens, f"tokens, {timing.decode_seconds:.1f} s")
                assert len(answers) == 1
    for kind in ("same chat", "new chat"):
        print(f"{kind}: {seconds[kind, 'off'] / seconds[kind, 'auto']:.2f}x")


if __name__ == "__main__":
    main()
