"""What only real engines can show. scripts/gpu_check.sh runs this; its name keeps it out of the suite."""

import json
import os
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scipy.stats import chi2_contingency

from specserve.core.files import load_config
from specserve.core.methods import HEADS
from specserve.trtllm.manifest import REPOSITORY, engine_dir
from specserve_build.recipes import make_recipes
from specserve_client import Client
from standin import CONTRACT

CONFIG = load_config(Path(os.environ["SPECSERVE_CONFIG"]), {})
RECIPES = make_recipes(CONFIG)
TEMPLATE = RECIPES[0].converter.parents[4] / "all_models/inflight_batcher_llm/tensorrt_llm/config.pbtxt"


@pytest.fixture
def client():
    with Client(os.environ["SPECSERVE_TEST_SERVER"].split()[1], timeout=120) as client:
        yield client


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_the_installed_tools_list_our_flags(recipe):
    for program, command in ((2, recipe.convert_command()), (1, recipe.build_command())):
        listed = re.findall(
            r"--[\w-]+", subprocess.check_output([*command[:program], "--help"], encoding="utf-8")
        )
        assert {part for part in command if part.startswith("--")} <= set(listed)


def test_nvidias_template_has_our_tensors_and_parameters():
    template = TEMPLATE.read_text(encoding="utf-8")
    for path in (engine_dir(CONFIG) / REPOSITORY).glob("tensorrt_llm_*/config.pbtxt"):
        ours = path.read_text(encoding="utf-8")
        for name, kind in re.findall(r'name: "(\w+)", data_type: (\w+)', ours):
            assert re.search(rf'name: "{name}"\s+data_type: ({kind}|\$\{{\w+\}})', template), name
        for key in re.findall(r'key: "(\w+)"', ours):
            assert key in CONTRACT["parameters"]
            assert f'"{key}"' in template


def test_guided_answers_end_and_leave_another_request_alone(client):
    """XGrammar ends every request of an engine that goes on past a guide's EOS."""
    schema = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(schema)}
    with client.stream("Once upon a time", speculation="off", max_tokens=1000, end_id=-1) as other:
        next(other)
        for _ in range(2):  # The second finds its prompt in the cache.
            answer = client.generate("Name a city. " * 40, chat=True, **guide)
            assert answer.finish_reason == "stop"
            assert json.loads(answer.text) in ({"city": "Köln"}, {"city": "Oslo"})
        assert list(other)[-1].finish_reason == "length"


@pytest.mark.parametrize("method", [method for method in CONFIG.drafters if method in HEADS])
def test_heads_stream_and_are_often_right(client, method):
    """Wrong rope factors or a wrong bias show as other text than the target's, or as few accepted tokens."""
    prompt = "Count from one to twenty in words. " * 40
    chunks = list(client.stream(prompt, chat=True, max_tokens=48, temperature=0, speculation=method))
    plain = client.generate(prompt, chat=True, max_tokens=48, temperature=0, speculation="off")
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert max(len(chunk.token_ids) for chunk in chunks) <= CONFIG.drafters[method].tree_depth + 1
    assert len(chunks) > 2
    assert chunks[-1].tokens_per_pass > 1.3


@pytest.mark.parametrize("method", [method for method in CONFIG.drafters if method not in HEADS])
@pytest.mark.timeout(1800)
def test_rounds_sample_as_the_plain_path_does(client, method):
    def sample(speculation):
        def once(_):
            options = {"temperature": 0.8, "top_k": 3, "top_p": 1, "max_tokens": 4, "num_draft_tokens": 2}
            return client.generate(
                "Random digits: 3 1 4 1 5 9 2 6 5 3 5 8 9 7 0", speculation=speculation, **options
            )

        with ThreadPoolExecutor(min(4, CONFIG.drafters[method].disable_by_batch_size)) as pool:
            answers = list(pool.map(once, range(int(os.environ.get("SPECSERVE_TEST_SAMPLES", 3000)))))
        drafting = sum(answer.total_draft_tokens > 0 for answer in answers)  # a lookup does not always match
        assert (drafting > len(answers) / 4) == (speculation != "off")
        return Counter(answer.token_ids[1:3] for answer in answers)

    plain, drafted = sample("off"), sample(method)
    common = [pair for pair, count in (plain + drafted).items() if count >= 10]
    assert len(common) > 1
    assert chi2_contingency([[counts[pair] for pair in common] for counts in (plain, drafted)]).pvalue > 1e-5
