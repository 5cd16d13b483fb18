"""Plain `transformers` decoding on this machine, to show that `off` is no straw man."""

import time
from typing import Any

import torch
import transformers

from specserve.bench.timing import Timing
from specserve.core.errors import ConfigError, one_line
from specserve_client import Response

DTYPES = ("bfloat16", "float16", "float32")


class Baseline:
    def __init__(self, model: str, device: str, dtype: str, chat: bool, max_tokens: int) -> None:
        """With `dtype` "best", each is tried on a short answer and the one that decodes fastest is kept."""
        transformers.logging.disable_progress_bar()
        self._name, self._device, self._chat = model, device, chat
        self.trials: dict[str, float] = {}  # tokens/s by dtype
        if dtype == "best":
            for candidate in DTYPES:
                self._load(candidate)
                timing = self._generate("Count to twenty.", 12, min_new_tokens=12)
                self.trials[candidate] = timing.decode_tokens / timing.decode_seconds
            dtype = max(self.trials, key=self.trials.__getitem__)
        self.dtype = dtype
        self._max_tokens = max_tokens
        self._load(dtype)

    def __call__(self, text: str) -> Timing:
        return self._generate(text, self._max_tokens)

    def _load(self, dtype: str) -> None:
        self._model: Any = None  # one copy at a time
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, trust_remote_code=False)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                self._name, dtype=dtype, trust_remote_code=False
            ).to(self._device)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"--transformers: cannot load {self._name!r} here: {one_line(error):.200}"
            ) from None
        self._generate("Hello", 2)  # brings the weights into memory

    def _generate(self, text: str, max_tokens: int, **options: int) -> Timing:
        times: list[float] = []

        def clock(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            ids.cpu()  # waits for a GPU
            times.append(time.perf_counter())
            return torch.zeros(1, dtype=torch.bool, device=ids.device)

        began = time.perf_counter()
        if self._chat:
            message = [{"role": "user", "content": text}]
            text = self._tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
        prompt = self._tokenizer(text, add_special_tokens=not self._chat, return_tensors="pt").to(
            self._device
        )
        length = prompt.input_ids.shape[1]
        output = self._model.generate(
            **prompt, do_sample=False, max_new_tokens=max_tokens, stopping_criteria=[clock], **options
        )
        ids = tuple(output[0, length:].tolist())
        answer = Response(
            text=self._tokenizer.decode(ids, skip_special_tokens=True),
            token_ids=ids,
            log_probs=(),
            finish_reason="length" if len(ids) == max_tokens else "stop",
            draft_method="off",
            gate_reason="",
            num_input_tokens=length,
            num_output_tokens=len(ids),
            num_target_passes=len(ids),
            total_draft_tokens=0,
            total_accepted_draft_tokens=0,
        )
        return Timing(answer, times[0] - began, times[-1] - times[0], len(ids) - 1)
