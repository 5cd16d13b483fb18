"""Whatever a prompt file is, it gives the right prompts or a refusal that names the cause."""

import csv
import gzip
import io
import json
import random

import pytest

from specserve import ConfigError
from specserve.bench.prompts import Prompt, read_prompts

TEXTS = ['Say "hi", twice;\nthen stop.', "Café | thé?"]
RECORDS = [{"id": f"q{at}", "task": "résumé", "prompt": text} for at, text in enumerate(TEXTS)]


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / name)

    return read


def table(records, **dialect):
    writer = csv.DictWriter(file := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


WRITERS = {
    ".csv": table,
    ".CSV": lambda records: "\ufeff" + table(records, delimiter=";", quoting=csv.QUOTE_ALL) + ";;\r\n",
    ".tsv": lambda records: table(records, delimiter="\t"),
    ".psv": lambda records: table(records, delimiter="|", lineterminator="\n"),
    ".json": lambda records: json.dumps(records, indent=2),
    ".JSON": lambda records: json.dumps(records, ensure_ascii=False),
    ".jsonl": lambda records: "\r\n".join(map(json.dumps, records)),
    ".ndjson": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
}


@pytest.mark.parametrize("own_suffix", WRITERS)
def test_a_format_is_read_under_any_name(read, own_suffix):
    for suffix in (own_suffix, ".txt", ".csv", ""):
        expected = [Prompt(*record.values()) for record in RECORDS]
        assert read("p" + suffix, WRITERS[own_suffix](RECORDS)) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.csv", 'id,prompt\n1,"One,\nand more"\n2,Two\n', {"1": "One,\nand more", "2": "Two"}),
        ("p.csv", 'Prompt\n"One\r\nmore"\n\nTwo', {"2": "One\nmore", "5": "Two"}),
        ("p.txt", 'act, Prompt\na, "One, more"\nact, Prompt\nb, Two', {"2": "One, more", "4": "Two"}),
        ("p.tsv", "prompt\nOne, more\nTwo", {"2": "One, more", "3": "Two"}),
        ("p.csv", "prompt\n" + "long " * 40_000, {"2": ("long " * 40_000).strip()}),
        ("p.txt", '["One", "Two"]', {"1": "One", "2": "Two"}),
        ("p.txt", '[\n "One",\n "Two"\n]', {"1": "One", "2": "Two"}),
        ("p.txt", '"One\\nmore"\n"Two"', {"1": "One\nmore", "2": "Two"}),
    ],
    ids=range(8),
)
def test_ids_and_texts(read, name, content, expected):
    assert {each.id: each.content for each in read(name, content)} == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Yes, please", "No, thanks"],
        ["Hello,world", "Two"],
        ["Shorten this, text, please", "Two"],
        ["One", "Fix the header: id,prompt"],
        ["[INST] One [/INST]", "[1, 2] is a list?"],
        ['"To be", who said it?', '"Quoted"'],
        ["<|im_start|>user", "a\tb"],
        ['["b", "a"] needs sorting', "Two"],
        ["- One", "- Two"],
        ["Question: One", "Question: Two"],
        ["One", '{"a": 1} means what?'],
    ],
)
def test_plain_text_stays_plain(read, lines):
    for name in ("p.txt", "prompts", "p.list"):
        assert [each.content for each in read(name, "\n".join(lines))] == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "One\nTwo", ":1: .* header that names one of the columns prompt"),
        ("p.txt", '1,"One\nmore"\n2,Two', ":1: .* header"),
        ("p.txt", "id,question\n1,One\n", ":1: .* header"),
        ("p.txt", "My prompts\n\nid,prompt\n1,One\n", ":1: .* header"),
        ("p.csv", "id,prompt\n1,One, more\n", ":2: has 3 fields where the header has 2"),
        ("p.csv", "id,prompt\n1,One\nmore\n", ":3: has 1 fields"),
        ("p.csv", 'id,prompt\n1,"One\n2,Two\n', ":2: not valid CSV"),
        ("p.csv", "id,prompt\n1,\n", ":2: needs text"),
        ("p.csv", "prompt,Prompt\nOne,Two\n", "'prompt' is there twice"),
        ("p.csv", "id,prompt\n", "holds no prompts"),
        ("p.txt", "[]", "holds no prompts"),
        ("p.txt", '[\n{"prompt": "One"},\n', ":2: not JSON"),
        ("p.txt", '# Mine\n{"prompt": "One"}', ":1: not JSON"),
        ("p.json", '["One", 2]', "item 2: needs text"),
        ("p.json", '{"prompts": ["One"]}', ":1: needs text"),
        ("p.txt", '[{"speaker": "user", "content": "One"}]\n' * 2, ":1: a message's role should be"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.jsonl", '{"prompt": "a", "task": "\\ud800"}', "half of a character"),
        ("p.txt", "One\nTwo".encode("utf-16"), ":1: not UTF-8"),
        ("p.txt", "One\nTwo".encode("utf-16-le"), ":1: not UTF-8"),
        ("p.txt", "One\nCafé".encode("cp1252"), ":2: not UTF-8"),
        ("p.txt", gzip.compress(b"One", mtime=0), ":1: not UTF-8"),
        ("p.parquet", "PAR1", r"a \.parquet file is not read"),
        ("p.yaml", "- One\n- Two", r"a \.yaml file is not read"),
        ("p.txt", "prompts:\n  - One\n  - Two", "is YAML"),
        ("p.txt", "- id: 1\n  prompt: One", "is YAML"),
        ("p.txt", '[[prompts]]\ntext = "One"', "is TOML"),
        ("p.txt", "<!DOCTYPE html>\n<p>Not found", "is HTML"),
        ("p.txt", "{\\rtf1 One}", "is RTF"),
        ("p.md", "# Prompts\n\nOne", "is Markdown"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1", "is a Git LFS pointer"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_the_cause(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)


def test_any_text_comes_back_and_any_damage_gives_prompts_or_one_line(read):
    rng, pieces = random.Random(0), [*"ab é,;|\t\n\"'[]{}:\\-#\u2028", "prompt"]

    def junk():
        return "".join(rng.choices(pieces, k=rng.randrange(8)))

    for _ in range(400):
        records = [{"id": str(at), "prompt": f"x{junk()}x"} for at in range(rng.randint(1, 3))]
        suffix, write = rng.choice(list(WRITERS.items()))
        name, text = "p" + rng.choice([suffix, ".txt"]), write(records)
        assert [{"id": each.id, "prompt": each.content} for each in read(name, text)] == records
        at = rng.randrange(len(text))
        try:
            outcome = all(
                str(each.content).strip() for each in read(name, text[:at] + junk() + text[at + 2 :])
            )
        except ConfigError as error:
            outcome = len(str(error).splitlines()) == 1
        assert outcome
