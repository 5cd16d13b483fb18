"""An argument parser with errors of one line, which also reads flags as vLLM's parser does."""

import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from specserve.core.errors import did_you_mean

_FLAG = re.compile(r"(--[\w.-]+|-[a-z]+\.[\w.-]+)(?:=(.*))?", re.DOTALL)
_TRUTHS = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


class Parser(ArgumentParser):
    # A command that takes the configuration's keys adds its flags only when it runs, as they need pydantic.
    add_late_flags: Callable[[ArgumentParser], None] | None = None

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")  # An error is one line, without the usage.

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if self.add_late_flags:
            self.add_late_flags(self)
            args = self._respell(list(args or ()))
        return super().parse_known_args(args, namespace)

    def _respell(self, words: list[str]) -> list[str]:
        """Reads `--max_model_len` and `--speculation off`.

        An unknown flag is refused here, before the word after it can be taken for the model.
        """
        respelt, known = [], self._option_string_actions
        while words and words[0] != "--":
            if not (found := _FLAG.fullmatch(word := words.pop(0))):
                respelt.append(word)
                continue
            flag, value = found[1].replace("_", "-"), found[2]
            if flag not in known:
                shown = [name for name, action in known.items() if action.help != SUPPRESS]
                self.error(f"{found[1]} is not supported{did_you_mean(flag, shown)}")
            if isinstance(known[flag], BooleanOptionalAction):
                if value is None and words and words[0].lower() in _TRUTHS:
                    value = words.pop(0)
                if (truth := _TRUTHS.get(str(value).lower())) is not None:
                    on, off = known[flag].option_strings
                    flag, value = on if truth == (flag == on) else off, None
            respelt.append(flag if value is None else f"{flag}={value}")
        return respelt + words
