"""Refuses what is plainly too large, since four more processes would copy it before the server did."""

from collections.abc import Sequence
from typing import Any

from specserve.core.options import MAX_PROMPT_IDS
from specserve.core.words import has_more_words
from specserve_client import InvalidRequest, Options, ServerInfo
from specserve_client.messages import Prompt

MAX_LISTED_LOG_PROBS = 2 * MAX_PROMPT_IDS  # lm-eval asks for two at each id.


def check_generation(prompts: Sequence[Prompt], options: Options, info: ServerInfo) -> None:
    per_prompt = options.get("num_return_sequences") or 1
    if (choices := len(prompts) * per_prompt) > info.max_in_flight:
        cause = f"{choices} answers are asked for, and the server holds at most {info.max_in_flight} at once"
        raise InvalidRequest("prompt" if len(prompts) > 1 else "n", cause)
    context = f"cannot fit the context of {info.max_model_len} (max_model_len)"
    for prompt in prompts:
        _check_length(prompt, info.max_model_len, info, context)
    # The server limits the scores of each prompt, but those of a list all go in one reply.
    if len(prompts) > 1 and (others := options.get("prompt_log_probs")) is not None:
        count = sum(map(len, prompts)) * (1 + others) * per_prompt
        if count > MAX_LISTED_LOG_PROBS:
            cause = f"this may be {count} log-probabilities, and a list's limit is {MAX_LISTED_LOG_PROBS}"
            raise InvalidRequest("prompt_log_probs", cause)


def check_listing(prompt: Prompt, info: ServerInfo) -> None:
    """A client may count a prompt's tokens to learn that it does not fit the context."""
    limit = max(info.max_model_len, MAX_PROMPT_IDS)
    _check_length(prompt, limit, info, f"are too many to list; the limit is {limit} tokens")


def _check_length(prompt: Prompt, most_tokens: int, info: ServerInfo, cause: str) -> None:
    parts: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if parts and isinstance(parts[0], int):
        if len(parts) > most_tokens:
            raise InvalidRequest("input_ids", f"{len(parts)} tokens {cause}")
        return
    # A template may leave out the reasoning in an assistant's message.
    texts = [message["content"] for message in parts if message["role"] != "assistant"]
    if has_more_words(texts, info.max_prompt_words * most_tokens // info.max_model_len):
        raise InvalidRequest("text_input", f"{sum(map(len, texts))} characters {cause}")
