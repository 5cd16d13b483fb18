import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from specserve.core.runtime import DraftCounts
from specserve.frontend.generation import Chunk
from specserve.frontend.sender import ResponseSender


def chunk(number):
    return Chunk(str(number), (number,), (), 0.0, "", "off", "", 1, number + 1, DraftCounts())


@pytest.mark.parametrize(("streams", "is_joined"), [(8, False), (16, True)])
def test_chunks_are_joined_only_when_many_streams_wait(streams, is_joined):
    sender, all_queued = ResponseSender(), threading.Barrier(streams + 1)
    blocked = [all_queued]

    def chunks():
        yield from map(chunk, range(5))
        all_queued.wait()
        raise ValueError("comes after the chunks")

    def client(_):
        def send(sent):
            if blocked:
                blocked.pop().wait()
            received.append(sent)

        received = []
        with pytest.raises(ValueError, match="after the chunks"):
            sender.stream(chunks(), send)
        return list(received)

    with ThreadPoolExecutor(streams) as pool:
        results = list(pool.map(client, range(streams)))
    for received in results:
        assert ("".join(each.text for each in received), received[-1].num_output_tokens) == ("01234", 5)
    assert any(len(received) < 5 for received in results) == is_joined
