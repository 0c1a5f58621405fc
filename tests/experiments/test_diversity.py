import numpy as np
import pytest

from rlprm.experiments import diversity

OUTPUTS = ["abab", "abcd"]


def test_lexical():
    assert diversity.distinct(OUTPUTS, 2) == pytest.approx(4 / 6)
    assert diversity.expectation_adjusted(OUTPUTS, 10, orders=range(1, 2)) == pytest.approx(0.7023, abs=1e-4)
    assert diversity.distinct(OUTPUTS, 5) is None and diversity.distinct(OUTPUTS[:1], 1) is None


def test_semantic():
    embeddings = np.array([[1.0, 0], [1, 0], [0, 1]])
    assert diversity.semantic(embeddings) == pytest.approx(2 / 3)
    assert diversity.cluster(embeddings, 0.95) == [0, 0, 2]


def test_effective():
    assert diversity.effective_fixed([0, 0, 1, None]) == 0.5
    assert diversity.effective_pairs([0, 0, 1, None]) == pytest.approx(1 / 3)
