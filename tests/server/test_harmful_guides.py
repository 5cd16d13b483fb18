"""Harmful guides under real Triton, whose stub has to find a Python for the zygote."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harmful_guides import CHAINED_DEFINITIONS
from support import MEDIUM


def test_harmful_guides_fail_alone_and_by_their_deadline(server):
    with openai.OpenAI(base_url=f"{server.openai}/v1", api_key="none", max_retries=0) as api:

        def ask(schema=None, **extra):
            if schema:
                described = {"name": "answer", "strict": True, "schema": schema}
                extra["response_format"] = {"type": "json_schema", "json_schema": described}
            messages = [{"role": "user", "content": "Name a city and its country, as JSON."}]
            return api.chat.completions.create(
                model=MEDIUM, messages=messages, max_tokens=40, extra_body=extra
            )

        def seconds_to_fail(_):
            started = time.monotonic()
            with pytest.raises(openai.APIStatusError, match=r"not complete after 1 s|too complex"):
                ask(guided_regex="(a{1000}){1000}", timeout_seconds=1)
            return time.monotonic() - started

        with pytest.raises(openai.BadRequestError, match="nest too deeply"):
            ask(CHAINED_DEFINITIONS)
        with ThreadPoolExecutor(8) as clients:
            assert max(clients.map(seconds_to_fail, range(8))) < 5
        answer = ask({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]})
        assert list(json.loads(answer.choices[0].message.content)) == ["city"]
