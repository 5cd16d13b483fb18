"""Decodes on TensorRT-LLM in three ways: without drafts, on an engine with heads, and in rounds of drafts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from specserve.core.errors import SpecserveError
from specserve.core.runtime import StepEvent
from specserve.trtllm import tensors
from specserve.trtllm.answer import Answer
from specserve.trtllm.calls import Calls
from specserve.trtllm.manifest import TARGET
from specserve.trtllm.proposer import Proposer
from specserve.trtllm.tensors import Tensors


def without_drafts(answer: Answer, calls: Calls, embedding_size: int, guide: Tensors) -> Iterator[StepEvent]:
    request = answer.request
    seed = request.sampling.seed
    extra: Tensors = {"return_log_probs": np.array([[True]])} if request.return_log_probs else {}
    extra |= guide | tensors.embedding_bias(request.logit_bias, embedding_size)
    extra |= tensors.word_list("bad_words_list", request.bad_words)
    if count := min(request.sampling.min_tokens, answer.remaining):
        # The backend's own min_tokens holds off a single end_id. Banning them all for so long is the same.
        banned = tensors.word_list("bad_words_list", [*request.bad_words, *zip(request.stop_ids)])
        yield from stream(answer, calls, TARGET, count, seed, extra | banned)
        seed = None if seed is None else seed ^ 0x9E3779B97F4A7C15  # The same seed would repeat its draws.
    if not answer.is_finished:
        yield from stream(answer, calls, TARGET, answer.remaining, seed, extra)


def with_heads(answer: Answer, calls: Calls, engine: str, depth: int) -> Iterator[StepEvent]:
    try:
        yield from stream(answer, calls, engine, answer.remaining, depth=depth)
    except SpecserveError as error:
        answer.note_fault(engine, error)
        if not answer.is_finished:  # The request is greedy, so the target can go on from any token.
            yield from stream(answer, calls, TARGET, answer.remaining)


def in_rounds(answer: Answer, calls: Calls, proposer: Proposer, logits_size: int) -> Iterator[StepEvent]:
    """Verifies a draft while there is one, and streams without drafts until there is one again."""
    if not answer.num_output_tokens and proposer.is_ready():  # The first token does not wait for a draft.
        yield from stream(answer, calls, TARGET, 1)
    options = answer.request.sampling
    while not (answer.is_finished or calls.is_cancelled):
        method, draft, is_predicted = proposer.propose(calls)
        if not draft:
            yield from stream(answer, calls, TARGET, answer.remaining, until=proposer.is_ready)
            continue
        inputs = tensors.generate(answer.tokens, len(draft) + 1, streaming=False)
        inputs |= tensors.sampling(options) | tensors.drafts(draft, options, logits_size)
        tokens = calls.collect(TARGET, inputs)
        if not tokens:
            return _check_cancelled(calls)
        # The engine may drop drafts to fit a chunk of context, so acceptance is counted by comparing ids.
        accepted = next(at for at, token in enumerate(tokens) if at == len(tokens) - 1 or token != draft[at])
        proposer.learn(method, len(draft), accepted)
        yield replace(answer.extend(tokens, method, len(draft), accepted), is_predicted=is_predicted)


def stream(
    answer: Answer,
    calls: Calls,
    engine: str,
    count: int,
    seed: int | None = None,
    extra: Tensors | None = None,
    depth: int = 0,
    until: Callable[[], bool] = bool,
) -> Iterator[StepEvent]:
    """Yields up to `count` tokens, and stops soon after `until` holds. `depth` is the engine's tree's."""
    request, goal = answer.request, answer.num_output_tokens + count
    inputs = tensors.generate(answer.tokens, count, streaming=count > 1)
    inputs |= tensors.sampling(request.sampling, seed)
    inputs |= tensors.word_list("stop_words_list", list(zip(request.stop_ids))) | (extra or {})
    for index, (tokens, log_probs) in enumerate(calls.run(engine, inputs)):
        if answer.is_finished:
            calls.stop()  # The engine went past an EOS.
            continue
        drafted = depth if index else 0  # The pass that reads the prompt has no tree.
        event = answer.extend(tokens, engine, drafted, min(drafted, len(tokens) - 1), log_probs)
        if not (answer.is_finished or calls.was_stopped) and until():
            calls.stop()  # Tokens that are already on their way are as good as any, and are kept.
        yield event
    if not (answer.is_finished or calls.was_stopped) and answer.num_output_tokens < goal:
        _check_cancelled(calls)


def _check_cancelled(calls: Calls) -> None:
    if not calls.is_cancelled:
        raise SpecserveError("the TensorRT-LLM engine ended a request early; its log may say why")
