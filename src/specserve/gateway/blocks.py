"""Turns chunks into blocks that open, grow and close, as the Responses API and Anthropic's stream them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from specserve.gateway.chat import Chat
from specserve.gateway.fields import Json
from specserve.gateway.replies import Replies, speculation
from specserve_client import Response

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""  # A call's text is its arguments.
    is_cut: bool = False  # The limit on tokens ended it.


class BlockReplies(Replies):
    """A subclass writes its API's events for each step, and the whole reply from `blocks`."""

    def __init__(self, body: Chat) -> None:
        self.blocks: list[Block] = []
        self._shows_reasoning = body.shows_reasoning
        self._has_begun = False

    @abstractmethod
    def begin(self, first: Response) -> list[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def end(self, last: Response) -> list[Json]: ...

    @abstractmethod
    def result(self, last: Response) -> Json: ...

    def whole(self, chunks: Sequence[Response]) -> Json:
        answer = Response.join(chunks)
        self.events(answer)
        return self.result(answer) | {"speculation": speculation([answer])}

    def events(self, chunk: Response) -> list[Json]:
        events = [] if self._has_begun else self.begin(chunk)
        self._has_begun = True
        for kind, text, call_id, name in self._pieces(chunk):
            if name or not self.blocks or self.blocks[-1].kind != kind:
                events += self.close(self.blocks[-1]) if self.blocks else []
                self.blocks.append(Block(kind, len(self.blocks), call_id, name))
                events += self.open(self.blocks[-1])
            self.blocks[-1].text += text
            events += self.grow(self.blocks[-1], text) if text else []
        if chunk.finish_reason:
            self.blocks[-1].is_cut = chunk.finish_reason == "length"
            events += [*self.close(self.blocks[-1]), *self.end(chunk)]
            events[-1]["speculation"] = speculation([chunk])
        return events

    def _pieces(self, chunk: Response) -> Iterator[tuple[Kind, str, str, str]]:
        """Only the piece that begins a call has an id and a name."""
        if chunk.reasoning and self._shows_reasoning:
            yield "reasoning", chunk.reasoning, "", ""
        if chunk.text:
            yield "text", chunk.text, "", ""
        for call in chunk.tool_calls:
            yield "call", call.arguments, call.id, call.name
        if chunk.finish_reason and not self.blocks:  # An empty answer is an empty text.
            yield "text", "", "", ""
