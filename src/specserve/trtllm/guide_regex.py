"""Passes the regexes that XGrammar reads as Rust does, and for which it finds the allowed tokens quickly."""

import re
import string
from dataclasses import dataclass

from specserve.core.errors import InvalidRequest

MAX_COUNT = 100
_MAX_DEPTH, _MAX_FORKS, _MAX_COST = 4, 8, 1000
_WIDE = 150  # This is the weight of a class that has the space and a letter, such as the dot.

# A class holds only ASCII. XGrammar's \d, \w and \s are narrower than Rust's, so none may be negated.
_MEMBER = r"(?:(?!&&|~~|\|\||[-\[\]\\])[ -~]|\\[nrt]|\\(?![\^<>A-Za-z0-9])[ -~])"
_RANGE = rf"{_MEMBER}(?:-{_MEMBER})?"
_CLASS = rf"\[\^-?(?:{_RANGE})+-?\]|\[(?!\^)-?(?:{_RANGE}|\\[dws])+-?\]|\\[dws]|\."
_LITERAL = r"[^\\\[\](){}|.*+?^$]|\\[nrt]|\\(?![<>A-Za-z0-9])[ -~]"
# XGrammar reads past the end of a sequence that {0} has left empty, and may crash.
_COUNT = r"(?P<sign>[*+?])|\{(?!0+(?:,0+)?\})(?P<least>[0-9]{1,3})(?P<comma>,(?P<most>[0-9]{1,3})?)?\}"
_PIECE = re.compile(rf"(?P<atom>{_CLASS}|(?P<literal>{_LITERAL})|\))(?P<count>(?:{_COUNT})\??)?|\((\?:)?|\|")
# XGrammar makes one automaton of a rule, which may grow exponentially or mix the starts and ends of
# alternatives. This empty rule keeps a loop or an alternative apart from what is next to it.
_APART = "()?"
_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


@dataclass
class _Group:
    cost: int = 0
    forks: int = 0  # Each choice of a count or an alternative multiplies the ways to read a token.
    has_bar: bool = False


def screen_regex(pattern: str) -> str:
    """Returns a regex whose matches all match `pattern`."""
    need(len(pattern) <= 4 * _MAX_COST, "so long a regex")
    pattern = re.sub(r"\\x([0-7][0-9A-Fa-f])|\\.", _without_hex, pattern)
    at, text, last, fence, groups = int(pattern.startswith("^")), "", "|", "", [_Group()]
    loops, fences = set(), set()  # These atoms repeat without limit, and these characters precede them.
    while pattern[at:] not in ("", "$"):
        piece = _PIECE.match(pattern, at)
        if not (piece and piece[0].isprintable()):
            raise not_served(f"the regex's syntax at {pattern[at : at + 12]!r}")
        written, atom, (least, most) = piece[0], piece["atom"], _counts(piece)
        need(written[0] not in "|)" or last[0] not in "|(", "an empty alternative in a regex")
        if written == "|":
            written, groups[-1].has_bar = f"|{_APART}", True
        elif not atom:
            groups.append(_Group())
        elif atom == ")":
            need(len(groups) > 1, "a ) without its (")
            need(most, "*, + or {n,} after a group, in place of a count such as {0,9},")
            inner = groups.pop()
            groups[-1].cost += (1 + inner.cost) * most * (2 if piece["count"] else 1)
            groups[-1].forks += (inner.forks + inner.has_bar) * most
        else:
            weight = _weight(piece, is_grouped=len(groups) > 1)
            weight = (weight + 2) * (1 + groups[-1].forks) if least < most else weight
            groups[-1].cost += weight * (most or least + 1)
            atom = r"[^\n]" if atom == "." else atom  # XGrammar's dot would match a newline.
            written = atom + (piece["count"] or "")
            if not most:  # XGrammar tracks each start of a loop, unless the loop is a class with a star.
                need(atom.isascii() and atom != r"\^", f"*, + or {{n,}} after {atom}")
                written = atom * least + (f"[{atom}]*" if piece["literal"] else f"{atom}*") + _APART
                loops.add(atom)
                fences |= {fence} if groups[1:] else set()
        groups[-1].forks += least < most if most else len(groups) == 1
        need(len(groups) <= 1 + _MAX_DEPTH, f"a regex with over {_MAX_DEPTH} levels of groups")
        at, text, last = piece.end(), text + written, piece[0]
        fence = _CONTROLS.get(last, last[-1]) if last == piece["literal"] else ""
    need(len(groups) == 1 and last != "|", "an open group or an empty alternative in a regex")
    need(groups[0].cost <= _MAX_COST, "a regex with so many classes or such high counts")
    need(groups[0].forks <= _MAX_FORKS, f"a regex with over {_MAX_FORKS} of ?, *, +, {{m,n}} and (a|b)")
    # It tracks each start of a group too. Only a character that no loop reads keeps their number bounded.
    is_fenced = all(fences) and not any(re.fullmatch(loop, each) for loop in loops for each in fences)
    need(is_fenced, "*, + or {n,} in a group, unless it follows a character that none of them repeats,")
    return text


def _without_hex(escape: re.Match[str]) -> str:
    """The gateway writes a choice's punctuation in hex, and XGrammar would read on past the two digits."""
    if not escape[1]:
        return escape[0]
    character = chr(int(escape[1], 16))
    return next((name for name, each in _CONTROLS.items() if each == character), re.escape(character))


def _counts(piece: re.Match[str]) -> tuple[int, int]:
    """Returns the least and the most repetitions. The most is 0 if there is no limit."""
    if piece["sign"]:
        return int(piece["sign"] == "+"), int(piece["sign"] == "?")
    least, most = int(piece["least"] or 1), int(piece["most"] or piece["least"] or 1)
    need(least <= most <= MAX_COUNT, f"a count that is out of order or over {MAX_COUNT}")
    return least, 0 if piece["comma"] == "," else most


def _weight(piece: re.Match[str], is_grouped: bool) -> int:
    """XGrammar tries each token that may start at an atom. Most start with a letter, or a space and one."""
    atom = piece["atom"]
    try:
        letters = len(re.findall(atom, string.ascii_letters)) + 20 * atom.startswith("[^")
    except re.error as error:
        raise InvalidRequest("guided_decoding_guide", f"the regex has a {error.msg}") from None
    if letters and re.match(atom, " "):
        is_free = piece["sign"] in ("*", "+") or not piece["count"]
        need(is_free and not is_grouped, f"{atom} in a group, or with ? or a count,")
        return _WIDE
    return letters * (4 if is_grouped else 1) if letters > 1 else 1


def need(condition: object, what: str) -> None:
    if not condition:
        raise not_served(what)


def not_served(what: str, field: str = "guided_decoding_guide") -> InvalidRequest:
    return InvalidRequest(field, f"{what} is not served on TensorRT-LLM; use the native runtime")
