"""Every drafter at once, on one copy of a target, under real Triton."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

from make_drafters import FIXTURES
from random_heads import METHODS, RandomHeads
from support import EVERY_TOKEN, NGRAM, Served, assert_greedy_like_reference, drafted_by, wait_for, words
from wire import generate


def test_all_heads_are_served_together(tmp_path, deep, monkeypatch):
    monkeypatch.setattr(Served, "variables", {})  # Unlike the other servers, this one has every core.
    heads = [RandomHeads(tmp_path / f"{method}-été", method, deep, stored=True) for method in METHODS]
    trees = [
        {"medusa_choices": [[rank] for rank in range(10)]},
        *[{"num_speculative_tokens": 3, "max_tree_nodes": 30}] * 2,
    ]
    entries = [
        NGRAM,
        drafted_by(deep),
        *(each.entry(**tree) for each, tree in zip(heads, trees, strict=True)),
        {"model": str(FIXTURES / "dspark-deepspec"), **trees[-1]},
    ]
    with Served(tmp_path, "--model", deep, "--speculative-config", json.dumps(entries)) as server:

        def ask(method, **options):
            return generate(
                server, text_input=words(EVERY_TOKEN), max_tokens=60, speculation=method, **options
            )

        with ThreadPoolExecutor(5) as pool:
            plain, auto, *answers = pool.map(ask, ["off", "auto", *METHODS, "dspark"])
        assert_greedy_like_reference(deep, EVERY_TOKEN, plain["output_ids"])
        assert auto["output_ids"] == plain["output_ids"]
        assert auto["draft_method"] == "ngram+draft_model+medusa+eagle+eagle3+dspark"

        def accepted(method):
            with urlopen(f"http://{server.metrics}/metrics") as response:
                line = rf'num_accepted_tokens_total{{[^}}]*method="{method}"[^}}]*}} (\d+)'
                return sum(map(int, re.findall(line, response.read().decode())))

        for method, answer in zip([*METHODS, "dspark"], answers, strict=True):
            assert (answer["output_ids"], answer["draft_method"]) == (plain["output_ids"], method)
            wait_for(lambda: accepted(method) >= answer["total_accepted_draft_tokens"] > 0)  # noqa: B023

        plain, medusa, *eagles = (ask(method, temperature=1.2, seed=3) for method in ("off", *METHODS))
        assert (medusa["gate_reason"], medusa["total_draft_tokens"]) == ("temperature", 0)
        for answer in eagles:
            assert (answer["output_ids"], answer["total_draft_tokens"] > 0) == (plain["output_ids"], True)
    assert "Traceback" not in server.output
