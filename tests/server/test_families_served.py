"""A fine-tune of a mixture with delta layers and an MTP head, under real Triton."""

from concurrent.futures import ThreadPoolExecutor

import peft
import transformers

from families import add_mtp, save_adapter, save_family
from support import EVERY_TOKEN, Served, assert_greedy_like_reference, words
from wire import generate


def test_an_adapter_of_a_qwen3_5_is_drafted_for_by_its_bases_head(tmp_path):
    base, adapter = save_family(tmp_path / "base", "qwen3_5_moe"), tmp_path / "adapter"
    save_adapter(adapter, base, target_modules=["q_proj", "in_proj_qkv"])
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    add_mtp(base)
    with Served(tmp_path, "--model", adapter) as server, ThreadPoolExecutor(3) as pool:

        def ask(method):
            return generate(server, text_input=words(EVERY_TOKEN), max_tokens=60, speculation=method)

        plain, auto, mtp = pool.map(ask, ["off", "auto", "mtp"])
    assert_greedy_like_reference(tmp_path / "merged", EVERY_TOKEN, plain["output_ids"])
    assert auto["output_ids"] == mtp["output_ids"] == plain["output_ids"]
    assert (auto["draft_method"], mtp["total_draft_tokens"] > 0) == ("ngram+suffix+mtp", True)
    assert "Traceback" not in server.output
