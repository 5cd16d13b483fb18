"""Runs in OpenVINO GenAI's own Python. A line in is [prompt, max_tokens], and a line out the timed steps."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


class Clock(genai.StreamerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[float, list[int]]] = []
        self._began = time.perf_counter()

    def write(self, tokens: int | list[int]) -> Any:
        if ids := [tokens] if isinstance(tokens, int) else tokens:
            self.steps.append((time.perf_counter() - self._began, ids))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        """Nothing is held back."""


if __name__ == "__main__":
    target, draft, draft_tokens, settings = json.loads(sys.argv[1])
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    if draft_tokens:
        settings["draft_model"] = genai.draft_model(draft, "CPU")
    pipeline = genai.LLMPipeline(target, "CPU", scheduler_config=scheduler, **settings)
    config = pipeline.get_generation_config()
    config.do_sample, config.num_assistant_tokens = False, draft_tokens
    config.repetition_penalty = 1.0  # whatever the checkpoint's default
    for line in sys.stdin:
        prompt, config.max_new_tokens = json.loads(line)
        clock = Clock()
        pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, clock)
        print(json.dumps(clock.steps), flush=True)
