"""How prompt lookup follows a request's prediction."""

import numpy as np
import pytest

from specserve.core.lookup import Predicted


def lines(*names):
    """Each name, and then twelve tokens that occur nowhere else."""
    return [token for at, name in enumerate(names, 1) for token in (*name, *range(100 * at, 100 * at + 12))]


def misses(prediction, answer, count):
    """The places in the answer where a draft of up to `count` tokens went wrong."""
    predicted, tokens, places = Predicted(prediction, prompt_length=1), [0], []
    while (at := len(tokens) - 1) < len(answer):
        draft = predicted.look_up(np.array(tokens), 1, 4, count).tokens[: len(answer) - at]
        right = next((depth for depth, token in enumerate(draft) if token != answer[at + depth]), len(draft))
        places += [at + right] * (right < len(draft))
        tokens += answer[at : at + right + 1]
    return places


def test_a_prediction_is_followed_through_lines_that_repeat():
    line = list(range(100, 120))
    text = [*line, 1, *line, 2, *line, 3, 4]
    predicted = Predicted(text, prompt_length=1)
    assert [predicted.look_up([0, *text[:at]], 1, 4, 1).tokens[0] for at in range(len(text))] == text


@pytest.mark.parametrize("count", [1, 5, 11])
@pytest.mark.parametrize(("old", "new"), [([1], [2]), ([1, 3], [2]), ([1], [2, 3, 4])])
def test_a_renaming_is_expected_once_it_was_seen_twice(old, new, count):
    places = misses(lines([], *[old] * 12), lines([], *[new] * 12), count)
    assert places
    assert max(places) < len(lines([], *[new] * 5))  # drafts may be ahead of what was learned


def test_a_single_change_is_not_expected_again():
    assert misses(lines([], *[[1]] * 6), lines([], [2], *[[1]] * 5), 5) == [12]


def test_renamings_cannot_grow_a_prediction_without_end():
    prediction, answer = lines([], [1], [1]) + [1] * 1000, lines([], [2] * 8, [2] * 8)
    predicted = Predicted(prediction, prompt_length=0)
    for at in range(len(answer)):
        predicted.look_up(answer[:at], 1, 4, 1)
    assert 1.9 < len(predicted._text) / len(prediction) < 2.1
