"""The TensorRT-LLM runtime in this process, on stand-ins that are made from the generated repository."""

from uuid import uuid4

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from specserve.core.files import load_config
from specserve.core.options import Sampling
from specserve.core.runtime import Request
from specserve.policy.gate import decide
from specserve.trtllm.manifest import REPOSITORY, read_manifest
from specserve.trtllm.runtime import TensorRtRuntime
from specserve_build import build
from standin.simulator import Engine
from support import FakeClock

PROMPT = [5, 9, 14, 3]


class Stack:
    def __init__(self, machine, **settings):
        self.config = load_config(machine.configure(**settings), {})
        build(self.config)
        self.load(machine)

    def load(self, machine):
        self.clock, self.seconds = FakeClock(), {}  # for each response of a kind of call
        self.engines, self.sent, self._stopped = {}, [], set()
        for path in (machine.engines / REPOSITORY).glob("tensorrt_llm_*/config.pbtxt"):
            parsed = text_format.Parse(path.read_bytes(), model_config_pb2.ModelConfig())
            parameters = {key: value.string_value for key, value in parsed.parameters.items()}
            self.engines[parsed.name] = Engine(parameters), {tensor.name for tensor in parsed.input}
        self.target = self.engines["tensorrt_llm_target"][0]
        self.runtime = TensorRtRuntime(self.config, read_manifest(self.config), self._call, self.clock)

    def _call(self, model, inputs, outputs, request_id):
        engine, declared = self.engines[model]
        assert set(inputs) <= declared
        kind = (
            "stop" if "stop" in inputs else "round" if "draft_input_ids" in inputs else model.split("_", 2)[2]
        )
        self.sent.append(kind)
        if kind == "stop":
            self._stopped.add(request_id)
        else:
            for response in engine.respond(inputs, lambda: request_id in self._stopped):
                self.clock.now += self.seconds.get(kind, 0)
                yield response

    def start(
        self,
        prompt=PROMPT,
        method="auto",
        length=None,
        max_tokens=40,
        stop_ids=(),
        log_probs=False,
        workload="interactive",
        fields=None,
        **options,
    ):
        self.id = uuid4().hex
        request = Request(
            id=self.id,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(**options),
            stop_ids=stop_ids,
            num_draft_tokens=length,
            return_log_probs=log_probs,
            workload=workload,
            is_background=workload == "batch",
            **(fields or {}),
        )
        self.decision = decide(self.config, request, self.runtime.capabilities().drafting, method, length)
        gated = {"methods": self.decision.methods, "overrides": self.decision.overrides}
        return self.runtime.submit(request.model_copy(update=gated))

    def run(self, *arguments, **options):
        self.sent.clear()
        events = list(self.start(*arguments, **options))
        assert [bool(event.finish_reason) for event in events] == [False] * (len(events) - 1) + [True]
        self.last = events[-1]
        return [token for event in events for token in event.token_ids]
