"""The block pool and the scheduler, which need no model."""

from specserve.backends.base import BLOCK_SIZE
from specserve.backends.blocks import BlockPool, extend_hashes
from specserve.core.runtime import Request
from specserve.engine.scheduler import Scheduler
from specserve.engine.sequence import Sequence


def hashes(tokens, salt=""):
    extend_hashes(found := [], tokens, salt)
    return found


def sequence(length, max_tokens=1, **fields):
    request = Request(id="", prompt=[1] * length, max_tokens=max_tokens, **fields)
    return Sequence(request, print, None, list(request.prompt), length + max_tokens)


def test_a_hash_covers_the_salt_all_earlier_blocks_and_the_next_token():
    text = list(range(2 * BLOCK_SIZE + 1))
    assert (len(hashes(text)), len(hashes(text[:-1]))) == (2, 1)
    assert not set(hashes(text)) & {*hashes(text, "salt"), *hashes([9, *text[1:]])}
    assert [a == b for a, b in zip(hashes(text), hashes([*text[:-1], 0]), strict=True)] == [True, False]


def test_cached_blocks_are_shared_and_the_end_of_a_text_is_evicted_first():
    pool = BlockPool(3)
    blocks, _ = pool.allocate(2)
    for block, name in zip(blocks, (b"a", b"b"), strict=True):
        pool.cache(block, name)
    assert (pool.allocate(2, [b"a", b"b"]), pool.allocate(2), pool.num_free) == ((blocks, 2), None, 1)
    pool.free(blocks + blocks)
    pool.allocate(2)
    assert pool.allocate(1, [b"a"]) == (blocks[:1], 1)


def test_prompts_share_the_prefill_budget_and_nobody_overtakes():
    scheduler = Scheduler(num_blocks=4, max_num_seqs=9, prefill_budget=16)
    first, second, large, small = sequence(10), sequence(10), sequence(150), sequence(1)
    for each in (first, second, large, small):
        scheduler.add(each)
    assert scheduler.admit() == [first, second]
    assert scheduler.schedule(scheduler.running) == {first: 10, second: 6}
    scheduler.remove(first)
    assert (scheduler.admit(), scheduler.num_waiting) == ([large], 1)


def test_the_latest_request_is_preempted_when_blocks_run_out():
    scheduler = Scheduler(num_blocks=10, max_num_seqs=9, prefill_budget=16)
    first, second = sequence(10, 600), sequence(10, 600)
    for each in (first, second):
        scheduler.add(each)
    scheduler.admit()
    first.tokens, second.num_computed = [1] * 300, 10
    assert (scheduler.admit(), scheduler.running) == ([], [first])
    assert (second.block_table, second.num_computed, scheduler.num_waiting) == ([], 0, 1)
