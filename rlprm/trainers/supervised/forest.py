"""Fitting a forest PRM to labelled steps."""

from collections import Counter
from collections.abc import Sequence
from math import isnan

from sklearn.ensemble import ExtraTreesRegressor

from rlprm.scorers.features import step_features
from rlprm.scorers.forest import ForestPRM, ForestSettings, Trees, feature_table
from rlprm.trainers.supervised.examples import TraceTargets, balance_within_questions
from rlprm.types import LabelledTrace

_TREES, _LEAF_STEPS = 200, 3
_MOST_FEATURES, _FEWEST_STEPS = 1000, 5


def train_forest(traces: Sequence[LabelledTrace], settings: ForestSettings, balance: bool, seed: int) -> ForestPRM:
    """A last step without a label takes the outcome, since an answer's features are those of all that led to it."""
    items = [TraceTargets.of(item) for item in traces]
    for item, labelled in zip(items, traces, strict=True):
        if item.steps and isnan(item.steps[-1]) and labelled.outcome is not None:
            item.steps[-1] = float(labelled.outcome)
    if balance:
        balance_within_questions(items)
    rows = [
        row
        for item in items
        for row in zip(step_features(item.trace, settings.with_context), item.steps, item.weights, strict=True)
        if not isnan(row[1])
    ]
    steps, targets, weights = zip(*rows, strict=True)
    counts = Counter(name for own in steps for name in sorted(own))
    names = [name for name, count in counts.most_common(_MOST_FEATURES) if count >= _FEWEST_STEPS]
    # On labels of 0 and 1 a regressor splits as a classifier would, and it takes soft labels too.
    forest = ExtraTreesRegressor(_TREES, min_samples_leaf=_LEAF_STEPS, max_features="sqrt", random_state=seed)
    return ForestPRM(Trees.of(forest.fit(feature_table(steps, names), targets, weights)), names, settings)
