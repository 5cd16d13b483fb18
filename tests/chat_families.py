"""Tiny models that write a byte at a time, with the added tokens and the turns of each family."""

import json
from typing import NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import edit_json, save_tiny

END = "<|im_end|>"


class Family(NamedTuple):
    special: list[str]
    added: list[str]
    template: str
    call: str  # The family's models write a call like this.


def _turns(body, tools="", start="<|im_start|>{{ m.role }}\n", answer="<|im_start|>assistant\n"):
    turns = f"{{% for m in messages %}}{start}{body}{END}{{% endfor %}}"
    return f"{tools}{turns}{{% if add_generation_prompt %}}{answer}{{% endif %}}"


def _each_call(text):
    return f"{{{{ m.content }}}}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}{{% endfor %}}"


_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_SWITCH = "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{{ note }}"
_CHATML, _TAGS = [END, "<|im_start|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
_HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"

FAMILIES = {
    "qwen": Family(
        _CHATML,
        _TAGS,
        _turns(_each_call(f"<tool_call>\n{_JSON}\n</tool_call>"), _TOOLS, answer=_SWITCH),
        _HERMES,
    ),
    # Its tags are plain text.
    "hermes": Family(_CHATML, [], _turns(_each_call(f"<tool_call>\n{_JSON}\n</tool_call>"), _TOOLS), _HERMES),
    # Its template drops earlier calls, and system messages after the first.
    "smollm3": Family(
        _CHATML,
        _TAGS,
        _turns(
            "{{ m.content if m.role != 'system' or loop.first }}",
            f"Reasoning Mode: /think\n{_TOOLS}",
            answer=_SWITCH,
        ),
        _HERMES,
    ),
    # Its template knows nothing of tools.
    "smollm2": Family(
        _CHATML,
        [],
        _turns("{{ m.content }}", f"You are named SmolLM, trained by Hugging Face{END}"),
        '<tool_call>[{"name": "NAME", "arguments": ARGUMENTS}]</tool_call>',
    ),
    # Nor do these.
    "phi3": Family(_CHATML, [], _turns("<|{{ m.role }}|>\n{{ m.content }}<|end|>"), _HERMES),
    "phi4": Family(_CHATML, [], _turns("<|im_sep|>{{ m.content }}"), _HERMES),
    "gemma": Family(_CHATML, [], _turns("<start_of_turn>{{ m.role }}{{ m.content }}"), _HERMES),
    "llama": Family(
        [END, "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        [],
        _turns(
            _ONE_CALL + _each_call(_JSON.replace('"arguments"', '"parameters"')),
            _TOOLS,
            _HEADER.format("{{ m.role }}"),
            _HEADER.format("assistant"),
        ),
        '{"name": "NAME", "parameters": ARGUMENTS}',
    ),
    "mistral": Family(
        [*_CHATML, "[TOOL_CALLS]"],
        [],
        _turns(_each_call(f"{_SHORT_ID}[TOOL_CALLS][{_JSON}]"), _TOOLS),
        '[TOOL_CALLS][{"name": "NAME", "arguments": ARGUMENTS}]',
    ),
    "ministral": Family(
        [*_CHATML, "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
        [],
        _turns(_each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), _TOOLS),
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    ),
}
# Its arguments stand in tags, so it has tests of its own.
TAGGED = Family(
    _CHATML,
    _TAGS,
    _turns(
        _each_call(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        _TOOLS,
        answer=_SWITCH,
    ),
    "",
)
PLAIN = Family(_CHATML, [], _turns("{{ m.content }}"), "")


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


def written(family, name, arguments):
    text = json.dumps(arguments, ensure_ascii=False)
    return FAMILIES[family].call.replace("NAME", name).replace("ARGUMENTS", text)


def save_family(folder, family):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(family.special)
    tokenizer.add_tokens(family.added)
    save_tiny(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=4096)
    edit_json(folder / "config.json", eos_token_id=tokenizer.token_to_id(END))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=family.template)
    wrapped.save_pretrained(folder)
    return folder
