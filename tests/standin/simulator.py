"""One TensorRT-LLM engine's documented behaviour, traps included, on real logits from transformers."""

import json
import re
import threading
from collections import deque
from functools import cached_property, lru_cache
from itertools import compress, count
from operator import ne
from pathlib import Path

import numpy as np

from standin.guides import Matcher, Vocabulary


class Logits:
    """A model that keeps its latest caches, to be quick."""

    def __init__(self, source):
        import transformers

        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        self._caches = []  # (tokens, cache), the latest last
        self._lock = threading.Lock()
        self.after = lru_cache(maxsize=512)(self._after)

    def _after(self, tokens):
        import torch
        import transformers

        with self._lock, torch.no_grad():
            best = max(self._caches, key=lambda entry: _shared(tokens, entry[0]), default=((), None))
            kept = min(_shared(tokens, best[0]), len(tokens) - 1)
            cache = transformers.DynamicCache()
            for index, layer in enumerate(best[1].layers if kept else ()):
                cache.update(layer.keys[:, :, :kept], layer.values[:, :, :kept], index)
            output = self._model(torch.tensor([tokens[kept:]]), past_key_values=cache, logits_to_keep=1)
            others = [entry for entry in self._caches if len(entry[0]) > kept or entry is not best]
            self._caches = [*others[-11:], (tokens, cache)]
            return output.logits[0, -1].double().numpy()


def _shared(one, other):
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def word_list(array):
    if array is None:
        return []
    ids, ends = array[0].tolist()
    ends = [end for end in ends if end > 0]
    return [tuple(ids[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


class Engine:
    def __init__(self, parameters, open_logits=Logits):
        """`parameters` are those of its config.pbtxt."""
        assert {
            "gpt_model_type",
            "tokenizer_dir",
            "guided_decoding_backend",
            "xgrammar_tokenizer_info_path",
        } <= set(parameters)
        config = json.loads(Path(parameters["gpt_model_path"], "config.json").read_bytes())
        self.built, self.converted = config["build_config"], config["pretrained_config"]
        self.mode = self.built["speculative_decoding_mode"]
        self.parameters = parameters
        self.discards = 0
        self.reused = []  # for each request, how many tokens of its prompt were found in the KV cache
        self.cached = deque(maxlen=64)  # the requests whose tokens are in the KV cache
        self.reports_log_probs = True  # as documented; by the source, a real target leaves them 0
        if self.mode == "draft_tokens_external":
            assert parameters["enable_kv_cache_reuse"] == "true"
        elif self.mode:
            tree = [
                node.split(",") for node in re.findall(r"\{([\d, ]+)\}", parameters[f"{self.mode}_choices"])
            ]
            assert max(map(len, tree)) == self.converted["depth"]
            assert len(tree) <= self.converted["max_draft_len"]
        self.vocabulary = None
        if parameters["guided_decoding_backend"] and parameters["xgrammar_tokenizer_info_path"]:
            self.vocabulary = Vocabulary(parameters["xgrammar_tokenizer_info_path"])
        self.logits = open_logits(_model_folder(self.converted["source"]))

    def run(self, inputs):
        """Yields each step's tokens and their log-probabilities."""
        request = _Request(self, inputs)
        prompt, limit = request.tokens, request.get("request_output_len")
        chunked = self.parameters.get("enable_chunked_context") == "true"
        if len(prompt) > min(
            self.built["max_seq_len"] - 1, np.inf if chunked else self.built["max_num_tokens"]
        ):
            raise ValueError("Prompt length exceeds maximum input length")
        limit = min(limit, self.built["max_seq_len"] - len(prompt))
        draft = inputs["draft_input_ids"][0].tolist() if "draft_input_ids" in inputs else []
        if draft and (self.mode != "draft_tokens_external" or len(draft) > self.built["max_draft_len"]):
            raise ValueError("Number of draft tokens is larger than maximum number of draft tokens")
        if draft and request.get("return_log_probs"):
            raise ValueError("A request with draft tokens cannot return log probabilities")
        reused = self._reuse(request)
        if draft and chunked and len(prompt) - reused + len(draft) > self.built["max_num_tokens"]:
            self.discards += 1  # the drafts do not fit the last chunk of context
            draft = []
        if draft:
            yield request.cut(request.verify(draft, inputs.get("draft_logits"))[:limit]), []
            return
        steps = 0
        while limit and not request.has_ended:
            # Heads are right for a varying number of tokens, none in the pass that reads the prompt.
            size = 1 + steps % (self.converted["depth"] + 1) if self.mode in ("medusa", "eagle") else 1
            tokens = []
            for _ in range(min(size, limit)):
                tokens.append(request.sample(request.plain_probs(tokens)))
            log_probs = []
            if request.get("return_log_probs"):
                log_probs = [np.log(softmax(self.logits.after(request.tokens))[tokens[0]])]
            yield request.cut(tokens), [value * self.reports_log_probs for value in log_probs]
            if request.matcher:
                request.matcher.accept(tokens[-1])
            limit, steps = limit - len(tokens), steps + 1

    def _reuse(self, request):
        """A block's key holds the LoRA task id, which an engine without LoRA uses for nothing else."""
        wanted, reused = request.tokens[:-1], 0
        for each in reversed(list(self.cached)):
            # Few requests can beat the best so far, and the tests of distributions send thousands.
            if each.task == request.task and each.tokens[reused : reused + 1] == wanted[reused : reused + 1]:
                reused = max(reused, _shared(wanted, each.tokens))
                if reused == len(wanted):
                    break
        if self.parameters["enable_kv_cache_reuse"] == "true":
            self.cached.append(request)
        self.reused.append(reused)
        return reused

    def respond(self, inputs, is_stopped=bool):
        """Yields the backend's responses."""
        excluded = inputs.get(
            "exclude_input_in_output", np.array(self.parameters["exclude_input_in_output"] == "true")
        )
        streaming = "streaming" in inputs and inputs["streaming"].item()
        tokens, log_probs = ([] if streaming or excluded.item() else inputs["input_ids"][0].tolist()), []
        for new, values in self.run(inputs):
            tokens, log_probs = tokens + new, log_probs + values
            if is_stopped():
                break
            if streaming:
                yield response(tokens, log_probs)
                tokens, log_probs = [], []
        if not streaming or is_stopped():
            yield response(tokens, log_probs)


def response(tokens, log_probs=()):
    outputs = {
        "output_ids": np.array([[tokens]], np.int32),
        "sequence_length": np.array([[len(tokens)]], np.int32),
    }
    return outputs | ({"output_log_probs": np.array([[log_probs]], np.float32)} if log_probs else {})


def _model_folder(weights):
    """The folder that a weights file was in. In the hub's cache, the file itself is among the blobs."""
    folder = Path(weights).parent
    return next(folder.parent.glob("snapshots/*")) if folder.name == "blobs" else folder


class _Request:
    def __init__(self, engine, inputs):
        self._engine, self._inputs = engine, inputs
        self.tokens = tuple(inputs["input_ids"][0].tolist())
        self.task, self.has_ended = self.get("lora_task_id"), False
        self.matcher = None
        if kind := self.get("guided_decoding_guide_type"):
            if not engine.vocabulary:
                raise ValueError("The request has a guide, but the engine has no guided decoder")
            self.matcher = Matcher(engine.vocabulary, kind, self.get("guided_decoding_guide"))
        self._temperature = self.get("temperature", 1.0)
        self._top_k, self._top_p = min(self.get("runtime_top_k", 0), 1024), self.get("runtime_top_p", 0.0)
        if self._temperature == 0:
            self._temperature = 1.0
            self._top_k, self._top_p = int("runtime_top_k" in inputs), float("runtime_top_p" in inputs)
        if not self._top_k and not self._top_p:
            self._top_k = 1  # greedy, whatever the temperature

    @cached_property
    def _rng(self):
        return np.random.default_rng(self.get("seed", 0))  # afresh for each request

    def get(self, name, default=None):
        return self._inputs[name].item() if name in self._inputs else default

    def sample(self, weights):
        if self._top_k == 1 and np.count_nonzero(weights) == 1:
            return int(weights.argmax())
        totals = weights.cumsum()
        assert weights.min() >= 0 < totals[-1]
        return int(totals.searchsorted(self._rng.random() * totals[-1], side="right"))

    def plain_probs(self, branch):
        """Draws a number below top-p, so the last token kept has only the mass left under the cut."""
        probs, order, before = self._ranked(branch)
        probs[order] = np.clip((self._top_p or 1) - before, 0, probs[order])
        return probs

    def verify(self, draft, draft_logits):
        if draft_logits is not None:
            ranks = self._engine.converted["ranks"]
            assert draft_logits.shape == (
                1,
                len(draft),
                -(-self._engine.converted["vocab_size"] // ranks) * ranks,
            )
        tokens = []
        for at, token in enumerate([*draft, None]):
            probs, order, before = self._ranked(tokens)
            probs[order[before >= (self._top_p or 1)]] = (
                0  # masks and renormalises: the last token stays whole
            )
            probs /= probs.sum()
            if token is None:
                return [*tokens, self.sample(probs)]
            if draft_logits is None:
                if self.sample(probs) != token:
                    return [*tokens, self.sample(probs)]  # again, with the drafted token still in
            else:
                guess = softmax(draft_logits[0, at, : len(probs)].astype(float))  # a bare softmax
                if not probs[token] > self._rng.random() * guess[token]:
                    return [*tokens, self.sample(np.maximum(probs - guess, 0))]
            tokens.append(token)

    def cut(self, tokens):
        """Ends at `end_id`, which is left out, or after a stop word, which is kept."""
        kept = []
        for token in tokens:
            if token == self.get("end_id", -1):
                self.has_ended = True
                break
            kept.append(token)
            self.tokens += (token,)
            if any(
                self.tokens[-len(word) :] == word for word in word_list(self._inputs.get("stop_words_list"))
            ):
                self.has_ended = True
                break
        return kept

    def _penalise(self, logits, history):
        seen, counts = np.unique(history, return_counts=True)  # the prompt counts
        penalty = self.get("repetition_penalty", 1.0)
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        logits[seen] -= self.get("presence_penalty", 0.0) + counts * self.get("frequency_penalty", 0.0)

    def _ranked(self, branch):
        """Probabilities after top-k, the ids from the likeliest down, and the mass before each of those."""
        history = (*self.tokens, *branch)
        logits = self._engine.logits.after(history).copy()
        if self.matcher and not branch:
            logits[~self.matcher.allowed(len(logits))] = -np.inf
        top_k = self._top_k
        if self._engine.mode in ("medusa", "eagle"):  # they ignore every option
            top_k = 1
        else:
            if "embedding_bias" in self._inputs:
                assert self._inputs["embedding_bias"].shape == (1, self._engine.converted["vocab_size"])
                logits += self._inputs["embedding_bias"][0]
            if any(name.endswith("_penalty") for name in self._inputs):
                self._penalise(logits, history)
            for *start, last in word_list(self._inputs.get("bad_words_list")):
                if not start or history[-len(start) :] == tuple(start):
                    logits[last] = -np.inf
            logits /= self._temperature + 1e-6
        order = (
            np.array([logits.argmax()]) if top_k == 1 else np.argsort(-logits, kind="stable")[: top_k or None]
        )
        probs = np.zeros(len(logits))
        probs[order] = softmax(logits[order])
        return probs, order, np.cumsum(probs[order]) - probs[order]
