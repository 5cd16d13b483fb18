"""Decode speed when editing a file, with and without a `prediction`. Needs a running server.

.venv/bin/python benchmarks/edit.py
"""

import uuid
from collections import Counter
from functools import partial

from specserve.bench.timing import timed
from specserve_client import Client, Options
from specserve_client.load.traffic import NEUTRAL

FILE = '''class Basket:
    """What a customer is about to buy."""

    def __init__(self):
        self.items = {}

    def add(self, name, price, count=1):
        if count < 1:
            raise ValueError("count must be positive")
        _, held = self.items.get(name, (price, 0))
        self.items[name] = (price, held + count)

    def remove(self, name):
        if name not in self.items:
            raise KeyError(f"{name} is not in the basket")
        del self.items[name]

    def total(self, discount=0.0):
        full = sum(price * count for price, count in self.items.values())
        return round(full * (1 - discount), 2)
'''
PROMPT = f"Rename `items` to `lines` in this code. Reply with the code only.\n\n```python\n{FILE}```"
ARMS: dict[str, Options] = {"off": {"speculation": "off"}, "auto": {}, "prediction": {"prediction": FILE}}
CHAT: Options = {**NEUTRAL, "temperature": 0, "chat": True}


def main() -> None:
    seconds, passes, answers = dict.fromkeys(ARMS, 0.0), Counter[str](), set()
    with Client() as client:
        for name in [*ARMS, *reversed(ARMS)]:
            options: Options = {**CHAT, "cache_salt": uuid.uuid4().hex}  # No arm may know another's answer.
            timing = timed(partial(client.stream, PROMPT, **ARMS[name] | options))
            seconds[name] += timing.decode_seconds
            passes[name] += timing.answer.num_target_passes
            answers.add(timing.answer.token_ids)
    (answer,) = answers  # every arm gives the same
    for name in ARMS:
        speedup, per_pass = seconds["off"] / seconds[name], 2 * len(answer) / passes[name]
        print(f"{name}: {speedup:.2f}x, {per_pass:.2f} tokens per pass, {len(answer)} tokens")


if __name__ == "__main__":
    main()
