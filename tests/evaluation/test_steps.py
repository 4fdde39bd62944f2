import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from prmtrain.evaluation.steps import auroc, step_metrics


@given(st.lists(st.tuples(st.sampled_from([0.0, 0.2, 0.5, 0.9, 1.0]), st.booleans()), min_size=1, max_size=30))
def test_auroc_equals_scikit_learn_with_ties(pairs):
    scores, positive = map(np.array, zip(*pairs, strict=True))
    expected = pytest.approx(roc_auc_score(positive, scores)) if len(set(positive)) == 2 else None
    assert auroc(scores, positive) == expected


def test_neutral_steps_and_their_probability_go_to_the_same_side():
    probabilities = np.array([[0.6, 0.3, 0.1], [0.1, 0.8, 0.1], [0.05, 0.9, 0.05], [0.2, 0.1, 0.7]])
    classes = np.array([0, 1, 2, 2])
    accuracy = {"accuracy_wrong": 1.0, "accuracy_correct": 1.0, "accuracy_neutral": 0.5}
    assert step_metrics(probabilities, classes, "positive") == {"step_auroc": 1.0, **accuracy}
    assert step_metrics(probabilities, classes, "negative") == {"step_auroc": pytest.approx(2 / 3), **accuracy}
