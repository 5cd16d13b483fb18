"""Sends a request for each prompt of a body, and reads them all as one stream."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from specserve_client import AsyncClient, InvalidRequest, Options, Response
from specserve_client.messages import Prompt


@asynccontextmanager
async def stream_all(
    client: AsyncClient, prompts: Sequence[Prompt], options: Options
) -> AsyncIterator[AsyncIterator[Response]]:
    """`sequence_index` counts the choices of all prompts. Leaving the block cancels every request."""
    if len(prompts) == 1:
        async with client.stream(prompts[0], **options) as stream:
            yield stream
        return
    # It holds one chunk, so that a client that reads slowly holds back every request. None ends a prompt.
    queue: asyncio.Queue[Response | Exception | None] = asyncio.Queue(1)
    per_prompt = options.get("num_return_sequences") or 1

    async def pump(index: int) -> None:
        try:
            async with client.stream(prompts[index], **options) as stream:
                async for chunk in stream:
                    await queue.put(replace(chunk, sequence_index=index * per_prompt + chunk.sequence_index))
            await queue.put(None)
        except InvalidRequest as error:
            is_prompts = error.field.startswith(("text_input", "input_ids"))
            await queue.put(InvalidRequest(f"prompt[{index}]", error.cause) if is_prompts else error)
        except Exception as error:
            await queue.put(error)

    async def read() -> AsyncIterator[Response]:
        for _ in prompts:
            while (chunk := await queue.get()) is not None:
                if isinstance(chunk, Exception):
                    raise chunk
                yield chunk

    tasks = [asyncio.create_task(pump(index)) for index in range(len(prompts))]
    try:
        yield read()
    finally:
        for task in tasks:
            task.cancel()
