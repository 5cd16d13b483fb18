"""Models, references and servers that the tests share."""

import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from types import MappingProxyType
from unittest import mock

import numpy as np
import psutil
import torch
import transformers
from scipy.stats import chisquare
from tokenizers import Tokenizer, models, pre_tokenizers

from specserve.backends.base import LoadOptions, Precision
from specserve.cli.main import main
from specserve.core.config import parse_config
from specserve.core.draft import Draft
from specserve.core.runtime import Request
from specserve.engine.plan import choose_backend
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network
from specserve.policy.cost import PassCost
from specserve.triton.wire import RunFolder

ROOT = Path(__file__).parents[1]
SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
NGRAM = {"method": "ngram"}
LOOP = " red green blue yellow black white" * 6 + " red green"  # one token a word
VOCAB = 50
BACKENDS = ["numba", "torch", *(["cuda", "cuda, eager"] if torch.cuda.is_available() else [])]
EVERY_TOKEN = [3, 17, 8, 3, 17, 21, *range(VOCAB), 30]  # a tiny prompt in which a lookup always has a guess

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class FixedCost(PassCost):
    def observe(self, rows, seconds):
        pass


def drafted_by(model, **settings):
    return {"method": "draft_model", "model": str(model), **settings}


def chain(tokens, probs=()):
    return Draft(tuple(tokens), tuple(range(-1, len(tokens) - 1)), tuple(probs))


def words(ids):
    """A prompt for a tiny model."""
    return " ".join(f"t{token}" for token in ids)


def save_tiny(folder, dtype=torch.float32, noise=0.0, vocabulary=None, save=None, family="llama", **config):
    """A random Llama whose sizes fit no vector or strip. With `noise`, a relative of it that agrees often."""
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 72,
        "intermediate_size": 101,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **shape | config)
    )
    base, extra = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=base) + noise * torch.randn(
                weight.shape, generator=extra
            )
            weight.copy_(0.15 * values + ("norm" in name) - 3 * ("A_log" in name))  # A state lasts.
    model.to(dtype).save_pretrained(folder, **save or {})
    tokenizer = Tokenizer(models.WordLevel(vocabulary or {f"t{n}": n for n in range(VOCAB)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Path(folder)


def add_request(engine, **fields):
    """Its events, as they come."""
    events = []
    engine.add(engine.prepare(Request(**fields), events.append))
    return events


def edit_json(path, **changes):
    values = json.loads(path.read_text(encoding="utf-8")) | changes
    path.unlink()  # it may be a link into the hub's cache
    path.write_text(json.dumps(values), encoding="utf-8")


def network_of(name):
    return open_network(Checkpoint.open(str(name)))


def settings_for(backend, threads=1):
    if backend.startswith("cuda"):
        return {"device": "cuda", "enforce_eager": "eager" in backend, "kv_cache_memory_bytes": "64MiB"}
    return {"backend": backend, "num_threads": threads}


def load_network(
    network, backend, dtype="float32", cache="float32", packed="", threads=2, aux=(), target=None
):
    """A backend's model, with no engine around it."""
    options = LoadOptions(
        Precision(dtype, cache, packed), network.spec.vocab_size, 512, 16, aux, num_states=4
    )
    return choose_backend(parse_config(settings_for(backend, threads))).load(network, options, target)


def open_model(name, *arguments, **options):
    return load_network(network_of(name), *arguments, **options)


@cache
def reference(name):
    """Plain transformers in fp32, never this project's engine."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, experts_implementation="eager"
    )


def reference_logits(name, ids):
    with torch.no_grad():
        return reference(str(name))(torch.tensor([list(ids)])).logits[0].numpy()


def assert_greedy_like_reference(name, prompt, output):
    """Every token is the reference's first choice, but for near-ties, which are shown."""
    logits = reference_logits(name, [*prompt, *output])[len(prompt) - 1 : -1]
    gaps = logits.max(axis=1) - logits[np.arange(len(output)), list(output)]
    for position in np.flatnonzero(gaps):
        print(f"near-tie at output token {position}: {gaps[position]:.1e} under the reference's choice")
    assert gaps.max() < 1e-3


def fit_of_tokens_2_and_3(name, outputs):
    """The p-value of answers to EVERY_TOKEN at temperature 0.8 and top_k 3, against the reference."""

    def choices(ids):
        top = torch.tensor(reference_logits(name, EVERY_TOKEN + ids)[-1]).double().topk(3)
        return zip(top.indices.tolist(), (top.values / 0.8).softmax(0).tolist(), strict=True)

    expected = Counter()
    for first, p in choices([]):
        for second, q in choices([first]):
            for third, r in choices([first, second]):
                expected[second, third] += p * q * r * len(outputs)
    seen = Counter(tuple(ids[1:3]) for ids in outputs)
    assert set(seen) <= set(expected)
    return chisquare([seen[pair] for pair in expected], list(expected.values())).pvalue


def free_ports(count=3):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def port_flags(ports):
    return [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), ports, strict=True)]


def specserve(*arguments, **options):
    command = [sys.executable, "-m", "specserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200, **options)


def specserve_in_process(*arguments, cwd="."):
    """As `specserve`, without the seconds that a new interpreter takes to import torch or transformers."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(signal, "signal"),
    ):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def traces_of(folder):
    """What is left of a server's files."""
    return [*Path("/dev/shm").glob(f"{folder.shm_prefix}*"), *folder.path.parent.glob(folder.path.name)]


class Served:
    """`specserve serve` on free loopback ports, as a context manager."""

    variables = MappingProxyType({})  # Every server has these in its environment.

    def __init__(
        self, folder, *flags, program=(sys.executable, "-m", "specserve"), environment=None, openai=False
    ):
        *ports, openai_port = free_ports(4)
        self.openai = f"http://127.0.0.1:{openai_port}"
        flags += (f"--openai-port={openai_port}",) * openai
        self.http, self.grpc, self.metrics = (f"127.0.0.1:{port}" for port in ports)
        self._run = None
        self._log = Path(folder, f"serve-{ports[0]}.log")
        with self._log.open("wb") as log:
            command = [*program, "serve", *port_flags(ports), *map(str, flags)]
            environment = {**(environment or os.environ), **self.variables}
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def child(self, word):
        """The process with this in its command line."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        for each in family:
            with contextlib.suppress(psutil.Error):
                if word in " ".join(each.cmdline()):
                    return each
        raise LookupError(word)

    @property
    def folder(self):
        """It holds Triton's own sockets, where the internal models can be called."""
        if not (self._run and self._run.path.exists()):
            self._run = RunFolder(Path(self.child("specserve.proxy").cmdline()[-1]))
        return self._run

    @property
    def curl_line(self):
        return re.search(r"^curl .*\n", self.output, re.MULTILINE)

    def __enter__(self):
        try:
            wait_for(lambda: self.curl_line or self.process.poll() is not None, seconds=240)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)
