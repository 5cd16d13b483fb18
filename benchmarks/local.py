"""Models and engines in a benchmark's own process, which may look inside them."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from specserve.backends.base import Model
from specserve.bench.encode import local_encoder
from specserve.bench.prompts import read_prompts
from specserve.core.files import load_config
from specserve.core.runtime import Request
from specserve.engine import load, sequence
from specserve.engine.engine import Engine
from specserve.engine.plan import make_plan


class Local:
    def __init__(self, file: Path | None = None, **settings: Any) -> None:
        self.config = load_config(file, settings)
        self.plan = make_plan(self.config)

    @cached_property
    def models(self) -> dict[str, Model]:
        return load.load_models(self.plan)

    def read(self, path: Path, ids: Sequence[str] | None = None) -> list[list[int]]:
        return list(map(local_encoder(self.plan.tokenizer), read_prompts(path, ids)))

    def engine(self, **changes: Any) -> Engine:
        return load.assemble(self.config.model_copy(update=changes), self.plan, self.models)

    def send(self, engine: Engine, prompts: Sequence[list[int]], **fields: Any) -> list[sequence.Sequence]:
        """The requests have no cache scope, so none finds its prompt cached or drafts from an answer."""
        usual = {"stop_ids": self.plan.target.network.checkpoint.eos_ids(), "cache_salt": None}
        requests = (Request(id=str(at), prompt=each, **usual | fields) for at, each in enumerate(prompts))
        sent = [engine.prepare(each, _raise_errors) for each in requests]
        for each in sent:
            engine.add(each)
        return sent


def _raise_errors(event: object) -> None:
    if isinstance(event, Exception):
        raise event
