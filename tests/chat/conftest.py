import json
from functools import cache

import pytest
from llguidance import LLTokenizer

from chat_families import FAMILIES, PLAIN, TAGGED, save_family
from specserve.core.config import parse_config
from specserve.core.runtime import Capabilities, DraftCounts, StepEvent, cut_at_end
from specserve.engine.guides.compiler import compile_answer
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import merge
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer
from specserve_client.messages import expand_shorthands

ASK = [{"role": "user", "content": "Go."}]


class Scripted:
    """A frontend whose runtime writes a given text, a token a step, as far as the real grammar lets it."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer(Checkpoint.open(str(folder)))
        self._frontend = Frontend(parse_config({"model": str(folder)}), self)

    def capabilities(self):
        return Capabilities(4096, len(self.tokenizer.tokens))

    def submit(self, request):
        ids, reason = cut_at_end(self._ids, request.stop_ids, request.max_tokens)
        if request.is_guided:
            description, end = self.tokenizer.for_grammars()
            bytes_ = LLTokenizer(description, eos_token=end)
            matcher = compile_answer(bytes_, request.guide, request.tools, request.frame)
            assert not matcher.is_error(), matcher.get_error()
            if not matcher.consume_tokens([end if each in request.stop_ids else each for each in ids]):
                raise PermissionError("the grammar does not allow this answer")
        return (
            StepEvent((token,), DraftCounts(count), finish_reason=reason if count == len(ids) else "")
            for count, token in enumerate(ids, 1)
        )

    def cancel(self, request_id):
        pass

    def _inputs(self, messages, options):
        values = {"text_input": json.dumps(messages), "conversation": True, "max_tokens": 1000}
        return self._frontend.parse(values | expand_shorthands(options))

    def prompt(self, messages=ASK, **options):
        return self._frontend.tokenize(self._inputs(messages, options))

    def stream(self, script, messages=ASK, **options):
        self._ids = self.tokenizer.encode(f"{script}<|im_end|>")
        self.generation = self._frontend.start(self._inputs(messages, options))
        return list(self.generation)

    def answer(self, *arguments, **options):
        return merge(self.stream(*arguments, **options))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(
        lambda name: save_family(
            tmp_path_factory.mktemp(name), (FAMILIES | {"tagged": TAGGED}).get(name, PLAIN)
        )
    )


@pytest.fixture(scope="session")
def scripted(folder_of):
    return cache(lambda name: Scripted(folder_of(name)))
