"""`transformers` decoding on this machine, to show that `off` is a fair baseline."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from specserve.bench.prompts import Prompt
from specserve.bench.timing import Timing, from_steps
from specserve.core.errors import ConfigError, one_line
from specserve.models.checkpoint import Checkpoint
from specserve.models.gguf.find import refuse_gguf
from specserve.models.quantized import refuse_quantized

DTYPES = ("bfloat16", "float16", "float32")


class _TimingStreamer:
    """transformers hands a streamer the prompt, and then each step's ids."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, list[int]]] = []
        self._began = time.perf_counter()

    def put(self, ids: torch.Tensor) -> None:
        self.steps.append((time.perf_counter() - self._began, ids.flatten().tolist()))

    def end(self) -> None:
        """Nothing is held back."""


class Baseline:
    def __init__(
        self,
        model: str,
        device: str,
        dtype: str,
        encode: Callable[[Prompt], list[int]],
        max_tokens: int,
        draft: str | None = None,
        revision: str | None = None,
    ) -> None:
        """With `dtype` "best", each is tried on a short answer and the one that decodes fastest is kept."""
        refuse_gguf(model, "--transformers")
        transformers.logging.disable_progress_bar()
        self._name, self._revision, self._draft, self._device = model, revision, draft, device
        self._encode, self._max_tokens = encode, max_tokens
        self.trials: dict[str, float] = {}  # tokens/s by dtype
        if dtype == "best":
            for candidate in DTYPES:
                self._load(candidate)
                timing = self._generate(Prompt("", "", "Count to twenty."), 12, min_new_tokens=12)
                self.trials[candidate] = timing.decode_tokens / timing.decode_seconds
            dtype = max(self.trials, key=self.trials.__getitem__)
        self.dtype = dtype
        self._load(dtype)

    def __call__(self, prompt: Prompt) -> Timing:
        return self._generate(prompt, prompt.request({"max_tokens": self._max_tokens}, {})["max_tokens"] or 0)

    def _load(self, dtype: str) -> None:
        self._model: Any = None  # The last copy is freed before the next is loaded.
        try:
            self._model = self._open(self._name, self._revision, dtype)
            self._assistant = self._open(self._draft, None, dtype) if self._draft else None
        except (OSError, ValueError) as error:
            cause = one_line(error)[:200]
            raise ConfigError(f"--transformers: cannot load {self._name!r} here: {cause}") from None
        self._generate(Prompt("", "", "Hello"), 2)  # A first answer pages the weights in.

    def _open(self, name: str, revision: str | None, dtype: str) -> Any:
        refuse_quantized(Checkpoint.open(name, revision), "the baseline is timed only on floats")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=False
        )
        return model.to(self._device)

    def _generate(self, prompt: Prompt, max_tokens: int, **options: int) -> Timing:
        ids = torch.tensor([self._encode(prompt)], device=self._device)
        streamer = _TimingStreamer()
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            repetition_penalty=1.0,  # The server too is asked to ignore the checkpoint's default.
            max_new_tokens=max_tokens,
            assistant_model=self._assistant,
            streamer=streamer,
            **options,
        )
        return from_steps(ids.shape[1], streamer.steps[1:])
