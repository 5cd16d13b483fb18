"""Any file gives a Config or a one-line ConfigError, and quickly."""

import random
import time

import pytest

from specserve import ConfigError
from specserve.core.config import Config, HealthConfig, WorkloadConfig
from specserve.core.files import load_config
from specserve.core.methods import DrafterConfig
from support import ROOT

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 50}]\n" for at in range(6))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{at + 1}: &a{at + 1} {{<<: [{f'*a{at}, ' * 50}]}}\n" for at in range(6)
)
PIECES = [
    *"[]{}:,-?#|>'\"\t\n \x00\x85\u2028\ufeffé=~%@`",
    *["&a ", "*a", "<<: ", "<<: *a\n", "? ", "\n---\n", "\n...\n", "\n  ", "\n- ", "%YAML 1.1\n---\n"],
    *["!!str ", "!!set ", "!!null ", "!!map ", "!!seq ", "!x ", "!%0a ", '"\\n"', '"\\0"', '"\\ud800"'],
]
VALUES = [
    *[
        "",
        "~",
        "[]",
        "{}",
        "[[]]",
        "[~]",
        "{a: b}",
        "[{}]",
        "[[0], [0, 0]]",
        "&a [*a]",
        "&a {k: *a}",
        '"a\\nb"',
    ],
    *["-1", "0", "1.5", "1e999", ".inf", "nan", "9" * 5000, "9" * 400 + "GiB", "1e400GiB", "٣", "off", "''"],
]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        began = time.process_time()
        try:
            return load_config(tmp_path / "c.yaml", {})
        finally:
            assert time.process_time() - began < 2

    return load


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "too many values"),
        (MERGES, "too many values"),
        (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 100}]", "too many values"),
        ("speculative_config: &a {speculative_config: *a}", "an alias refers to itself"),
        ("health: &a {<<: *a}", "an alias refers to itself"),
        ("model: " + "[" * 20_000, "nested too deeply"),
        ("model:\n" + "- " * 20_000, "nested too deeply"),
        ("model: [" + ("[" * 200 + "]" * 200 + ",") * 300, "nested too deeply"),
        ("model: [" + "a," * 60_000, "too many values"),
        ("# " + "x" * 200_000, "too long"),
        ("model: !ENV MODEL", ":1: the tag '!ENV' is not supported"),
        ("model: m\nhealth: !!python/object:os.Health {}", ":2: the tag '!!python/object"),
        ("model: !!binary bQ==", "'!!binary' is not supported"),
        ("[a, b]: c", ":1: a key should be a short name"),
        ('"a\\nb": c', ":1: a key should be a short name"),
        ("model: a\n---\nmodel: b", ":3: is in a second YAML document"),
        ("health: {<<: 3}", "`<<` takes a mapping"),
        ("a: &a 1\nb: &a 2", ":2: not valid YAML: found duplicate anchor"),
        ('model: "\\UFFFFFFFF"', "not valid YAML"),
        ('model: "a\\0"', "an escape for NUL"),
        ("model: m".encode("utf-16-le"), ":1: holds a control character"),
        (b"#\n" * 9000 + b"model: \xe9", ":9001: not UTF-8"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_refusal_names_the_cause(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_aliases_merge_keys_and_document_marks_mean_what_yaml_says(load):
    config = load(
        """---
model: &name !!str m
speculative_config:
  - &first {method: ngram, num_speculative_tokens: 3, disable_by_batch_size: 2}
  - model: *name
    method: draft_model
    <<: [{disable_by_batch_size: 5}, *first]
---
"""
    )
    draft = config.drafters["draft_model"]
    assert (draft.model, draft.num_speculative_tokens, draft.disable_by_batch_size) == ("m", 3, 5)


def outcome(load, text):
    try:
        load(text)
    except ConfigError as error:
        message = str(error)
    else:
        return "read"
    assert len(message.splitlines()) == 1, (text, message)
    return "refused"


def test_damaged_files(load):
    rng, outcomes = random.Random(0), set()
    files = [path.read_text(encoding="utf-8") for path in sorted((ROOT / "configs").glob("*.yaml"))]
    for _ in range(1000):
        text = rng.choice(files)
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(text)), rng.choice(rng.choice(files).splitlines(keepends=True))
            text = text[:at] + rng.choice([*rng.choices(PIECES, k=4), other]) + text[at + rng.randrange(3) :]
        outcomes.add(outcome(load, text))
    assert outcomes == {"read", "refused"}


def test_odd_values_for_every_key(load):
    outcomes = set()
    places = {
        "model: m\n{}": Config,
        "model: m\nhealth:\n  {}": HealthConfig,
        "model: m\nworkloads:\n w:\n  {}": WorkloadConfig,
        **{
            f"model: m\nspeculative_config:\n  method: {each}\n  {{}}": DrafterConfig
            for each in ("ngram", "medusa")
        },
    }
    for place, section in places.items():
        for key in section.model_fields:
            for value in VALUES:
                outcomes.add(outcome(load, place.format(f"{key}: {value}")))
    assert outcomes == {"read", "refused"}
