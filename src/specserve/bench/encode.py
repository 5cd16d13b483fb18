"""Gives a prompt the ids that a server would, for the tools that run a model in their own process."""

from collections.abc import Callable

from specserve.bench.prompts import Prompt
from specserve.frontend.chat.conversation import parse_tools
from specserve.frontend.chat.template import ChatTemplate
from specserve.frontend.inputs import parse_inputs
from specserve.models.tokenizer import Tokenizer
from specserve_client.messages import LISTS, to_tensors


def local_encoder(tokenizer: Tokenizer, chat: bool = True) -> Callable[[Prompt], list[int]]:
    template = ChatTemplate(tokenizer)

    def encode(prompt: Prompt) -> list[int]:
        tensors = to_tensors(prompt.content, prompt.request({"chat": chat}, {}))
        inputs = parse_inputs(
            {name: each if name in LISTS else each[0] for name, each in tensors.items()}, {}
        )
        if not inputs.is_chat:
            return tokenizer.encode(inputs.text_input)
        return template.encode(inputs.messages(), parse_tools(inputs), inputs, None)

    return encode
