"""Decode speed when a file is edited, or asked for again with one change. Needs a running server.

.venv/bin/python benchmarks/edit.py
"""

import uuid
from pathlib import Path

from specserve.bench import report
from specserve.bench.prompts import Prompt
from specserve.bench.run import interleave
from specserve.bench.timing import Runner, Timing, asker
from specserve_client import Client, Message, Options

FILE = Path(__file__).with_name("basket.txt").read_text(encoding="utf-8")
EDIT = f"Rename `items` to `lines` in this code. Reply with the code only.\n\n```python\n{FILE}```"
FILES = {  # Each is asked for under its first name, and then under the second.
    ("Basket", "Cart"): "Write a Python class {} with the methods add, remove, count, clear and total.",
    ("Ledger", "Account"): "Write a Python class {} with deposit, withdraw, transfer and a history.",
    ("Queue", "Line"): "Write a JavaScript class {} with enqueue, dequeue, peek, size and clear.",
}


def main(client: Client) -> None:
    prompts, earlier = [Prompt("edit", "an edit of a given file", EDIT)], {}
    off, auto = asker(client, {}, {"speculation": "off"}), asker(client, {}, {})
    for (old, new), request in FILES.items():
        first, again = (
            Prompt(n, "a new chat", request.format(n) + " Reply with the code only.") for n in (old, new)
        )
        texts = str(first.content), auto(first).answer.text, f"Write it again, with {old} named {new}."
        turns = [Message(role="assistant" if at % 2 else "user", content=n) for at, n in enumerate(texts)]
        prompts, earlier[new] = [*prompts, again, Prompt(new, "the same chat", turns)], first

    def after_its_first_request(prompt: Prompt) -> Timing:
        ask = asker(client, {"cache_salt": uuid.uuid4().hex}, {})
        return [ask(each) for each in (earlier.get(prompt.id), prompt) if each][-1]

    predicted: Options = {"prediction": FILE}
    arms: dict[str, Runner] = {"off": off, "auto": after_its_first_request}
    report.show_runs(list(interleave(prompts[:1], arms | {"prediction": asker(client, {}, predicted)}, 3)))
    report.show_runs(list(interleave(prompts[1:], arms, 1)))


if __name__ == "__main__":
    main(Client())
