"""An engine that only waits: every 8 ms, each request in flight gets a step. For bls_benchmark.py.

Its "model" follows from the prompt's first token. After COPY it repeats the text from PERIOD tokens back,
and otherwise it writes tokens that no prompt holds.
"""

import threading
import time
from queue import SimpleQueue

from standin.backend import FINAL, Backend, to_response
from standin.simulator import response

STEP_SECONDS = 0.008
COPY, PERIOD, FRESH = 1, 3000, 60000


def next_token(tokens):
    return tokens[-PERIOD] if tokens[0] == COPY else FRESH + len(tokens)


class TritonPythonModel(Backend):
    def load(self):
        self.arrivals = SimpleQueue()
        threading.Thread(target=self._loop, daemon=True).start()

    def start(self, name, inputs, sender):
        self.arrivals.put(self._steps(name, inputs, sender, self.stops[name]))

    def _loop(self):
        running, due = [], 0
        while True:
            if not running:  # an idle engine starts a step as soon as a request comes
                running, due = [self.arrivals.get()], 0
            running += [self.arrivals.get() for _ in range(self.arrivals.qsize())]
            # Responses are sent during the next step, as from a real engine's own thread.
            now = time.perf_counter()
            due = max(due + STEP_SECONDS, now) if due else now + STEP_SECONDS
            time.sleep(due - now)
            running = [steps for steps in running if next(steps)]

    def _steps(self, name, inputs, sender, stop):
        tokens, count = inputs["input_ids"][0].tolist(), inputs["request_output_len"].item()
        start, streaming = len(tokens), inputs["streaming"].item()
        draft = inputs["draft_input_ids"][0].tolist() if "draft_input_ids" in inputs else None
        while True:
            tokens.append(next_token(tokens))
            for token in draft or ():
                if token != tokens[-1]:
                    break
                tokens.append(next_token(tokens))
            last = bool(draft) or len(tokens) - start >= count or stop.is_set()
            if last or streaming:
                sender.send(
                    to_response(response(tokens[-1:] if streaming else tokens[start:])), flags=FINAL * last
                )
            if last:
                self.stops.pop(name, None)
            yield not last
