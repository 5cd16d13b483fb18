"""Runs every prompt with every method in turn, so that a machine's drift affects all methods alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from specserve.bench.prompts import Prompt
from specserve.bench.timing import Timing
from specserve_client import InvalidRequest

Runner = Callable[[str], Timing]


@dataclass(frozen=True)
class Run:
    prompt: Prompt
    method: str
    round: int
    timing: Timing


def interleave(prompts: Sequence[Prompt], runners: Mapping[str, Runner], rounds: int) -> Iterator[Run]:
    methods = list(runners)
    for number in range(rounds):
        for prompt in prompts:
            for method in methods:
                try:
                    timing = runners[method](prompt.text)
                except InvalidRequest as error:
                    raise InvalidRequest(f"prompt {prompt.id}", str(error)) from None
                yield Run(prompt, method, number, timing)
            methods.append(methods.pop(0))  # No method is always first.
