"""The flags of `vllm serve` that are no key of ours. One that cannot change an answer is accepted."""

import json
import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specserve.core.errors import ConfigError

# These choose a parser, a log, a kernel or a schedule, or permit what is never needed here.
_IDLE_SWITCHES = """
    enable-auto-tool-choice trust-remote-code enable-chunked-prefill async-scheduling language-model-only
    disable-custom-all-reduce enable-expert-parallel enable-prompt-tokens-details enable-log-requests
    disable-log-requests enable-log-outputs disable-log-stats disable-uvicorn-access-log
    disable-fastapi-docs disable-frontend-multiprocessing use-tqdm-on-load
"""
_IDLE_VALUES = """
    tool-call-parser reasoning-parser guided-decoding-backend max-logprobs
    swap-space block-size cpu-offload-gb distributed-executor-backend attention-backend compilation-config
    optimization-level max-seq-len-to-capture max-cudagraph-capture-size num-scheduler-steps stream-interval
    api-server-count limit-mm-per-prompt download-dir uvicorn-log-level log-level max-log-len
"""
# These are accepted with the values that say what happens here anyway. The text explains any other.
_ONE_DEVICE = "run several servers, or set --tensor-parallel-size on TensorRT-LLM"
_LIMITED = {
    "pipeline-parallel-size": (["1"], _ONE_DEVICE),
    "data-parallel-size": (["1"], _ONE_DEVICE),
    "generation-config": (["auto"], "the checkpoint's defaults apply, unless --default-temperature is set"),
    "tokenizer-mode": (["auto", "hf"], "the checkpoint's own tokenizer is used"),
    "chat-template-content-format": (["auto", "string"], "a template gets each message's content as text"),
    "load-format": (["auto", "hf", "safetensors", "gguf"], "the format is read from the checkpoint"),
    "config-format": (["auto", "hf"], "config.json is read"),
    "runner": (["auto", "generate"], "only generation is served"),
    "task": (["auto", "generate"], "only generation is served"),
    "scheduling-policy": (["fcfs"], "workload classes set priorities"),
    "allowed-methods": (['["*"]'], "an allowed origin may use every route"),
    "allowed-headers": (['["*"]'], "an allowed origin may send any header"),
}
_NO_ADAPTERS = "adapters are not chosen by request; give one's folder as the model"
_NO_TLS = "there is no TLS; put a reverse proxy in front"
# Any other flag is refused too, but without a reason.
_REFUSED = {
    **dict.fromkeys(["enable-lora", "lora-modules", "max-loras", "max-lora-rank"], _NO_ADAPTERS),
    **dict.fromkeys(["ssl-keyfile", "ssl-certfile", "ssl-ca-certs"], _NO_TLS),
    **dict.fromkeys(["hf-overrides", "rope-scaling"], "serve a copy of the model with config.json changed"),
    **dict.fromkeys(["tokenizer", "tokenizer-revision"], "the checkpoint's own tokenizer is used"),
    "allow-credentials": "a page sends the API key in a header",
    "seed": "send a seed with each request",
}
# Each of these takes a JSON object, of which one key is served, as a key of ours.
_OBJECTS = {
    "default-chat-template-kwargs": ("enable_thinking", "enable_thinking"),
    "override-generation-config": ("temperature", "default_temperature"),
}
_SHORT = {
    "pipeline-parallel-size": ["-pp"],
    "data-parallel-size": ["-dp"],
    "compilation-config": ["-cc"],
    "optimization-level": ["-O"],
}
# As `--quantization`, these only say what a checkpoint is. Each has our name for that.
_STORED_FORMATS = {
    **{name: name for name in ("awq", "gptq", "fp8", "fbgemm_fp8", "compressed-tensors", "gguf")},
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
}


class _Noted(Action):
    def __call__(
        self, parser: ArgumentParser, options: Namespace, values: Any, flag: str | None = None
    ) -> None:
        options.idle_flags = [*options.idle_flags, flag]


class _Refused(Action):
    def __call__(
        self, parser: ArgumentParser, options: Namespace, values: Any, flag: str | None = None
    ) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


def add_vllm_flags(parser: ArgumentParser) -> None:
    def add(name: str, *others: str, **form: Any) -> None:
        parser.add_argument(f"--{name}", *others, *_SHORT.get(name, []), help=SUPPRESS, **form)

    parser.set_defaults(idle_flags=[])
    for name in _IDLE_SWITCHES.split():
        add(name, f"--no-{name}", action=_Noted, nargs=0)
    for name in _IDLE_VALUES.split():
        add(name, action=_Noted)
    for name, (values, cause) in _LIMITED.items():
        add(name, type=_one_of(values, cause))
    for name, cause in _REFUSED.items():
        add(name, action=_Refused, nargs="*", const=cause)
    for kind in ("image", "video", "audio"):
        add(f"limit-mm-per-prompt.{kind}", action=_Noted)
    for name, (theirs, ours) in _OBJECTS.items():
        add(name, dest=ours, type=_only_key(theirs))
    add("hf-token", nargs="?")  # Alone, it asks for the stored token, which the hub's client sends anyway.


def translate(options: Namespace) -> str | None:
    """Takes out what is no value of a key. Returns the format that `--quantization` says the model has."""
    if options.hf_token:
        os.environ["HF_TOKEN"] = options.hf_token
    if stored := _STORED_FORMATS.get(options.quantization):
        options.quantization = "none"
    return stored


def check_format(stored: str, model: str, revision: str | None) -> None:
    """vLLM would round a model of floats to FP8, or refuse it."""
    from specserve.models.checkpoint import Checkpoint  # These imports are late, so that `--help` is quick.
    from specserve.models.gguf.find import is_gguf
    from specserve.models.quantized import METHODS, read_method

    if stored == "gguf":
        matches = is_gguf(model)
    else:
        matches = isinstance(read_method(Checkpoint.open(model, revision)), METHODS[stored])
    if not matches:
        raise ConfigError(
            f"--quantization: model {model!r} is not stored as {stored}; leave the flag out, or round a "
            "model of floats with int8 or int4"
        )


def _one_of(values: list[str], cause: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in values:
            raise ArgumentTypeError(f"{text!r:.60} is not supported: {cause}")
        return text

    return check


def _only_key(key: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        with suppress(ValueError):
            if isinstance(values := json.loads(text), dict):
                if others := sorted(values.keys() - {key}):
                    raise ArgumentTypeError(f"{others[0]} is not supported here; send it with each request")
                return values.get(key, SUPPRESS)  # argparse then leaves the key as it is.
        raise ArgumentTypeError(f"should be a JSON object, not {text!r:.60}")

    return read
