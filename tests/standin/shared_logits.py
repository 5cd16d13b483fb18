"""Lends the tests' own process to the stand-in engines under Triton, for their logits.

Each engine would otherwise import transformers, load the model, and repeat the others' passes.
"""

import os
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Client, Listener

from standin.simulator import Logits

VARIABLE = "STANDIN_LOGITS"


class LogitsServer:
    """A context manager. The engines find it by its `address`, in VARIABLE."""

    def __init__(self):
        self.asked = self.answered = 0
        self._listener, self._lock, self._open = Listener(family="AF_UNIX"), threading.Lock(), cache(Logits)
        self.address = self._listener.address

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._answer, args=[self._listener.accept()], daemon=True).start()

    def _answer(self, connection):
        with connection, suppress(EOFError, ConnectionError):
            while True:
                source, tokens = connection.recv()
                with self._lock:
                    self.asked += 1
                    logits = self._open(source).after(tokens)
                    self.answered += 1
                connection.send(logits)


class RemoteLogits:
    def __init__(self, source):
        self._source, self._connection, self._lock = source, Client(os.environ[VARIABLE]), threading.Lock()

    def after(self, tokens):
        with self._lock:
            self._connection.send((self._source, tokens))
            return self._connection.recv()
