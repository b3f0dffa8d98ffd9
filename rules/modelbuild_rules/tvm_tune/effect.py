"""What a change of one kernel's schedule did in a model: to its own time, and to that of the next layer."""

import math
from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np

from modelbuild_rules.tvm_tune.surrogate import Gap

#: About what a schedule saves or costs the next layer, as a share of its own kernel's time.
_USUAL_REACH = 0.04
#: However much the next layer gains, a kernel keeps this share of its time.
_LEAST_RATIO = 0.1


def effect(layers: Sequence[str], races: Sequence[np.ndarray], kernel: str, changed: Collection[str]) -> Gap:
    """Each race has the seconds of [before or after, round, layer]. Layers that `changed` too are left out.

    The noise of a long layer would drown a short one before it. So what the next layer shows counts only as
    far as it could be told from noise.
    """
    own = [n for n, layer in enumerate(layers) if layer == kernel]
    following = [n + 1 for n in own if n + 1 < len(layers) and layers[n + 1] not in changed]
    itself, beyond = [], []
    for seconds in races:
        (before, after), (first, then) = seconds[..., own].sum(-1), seconds[..., following].sum(-1)
        itself.append(Gap.of(np.log(after / before)))
        beyond.append(Gap.of((then - first) / before, float(np.median(first / before))))
    gap = reduce(Gap.joined, itself)
    if not all(each.variance for each in beyond):
        return gap
    passed_on = reduce(Gap.joined, beyond)
    trust = _USUAL_REACH**2 / (_USUAL_REACH**2 + passed_on.variance)
    ratio = max(gap.ratio + trust * passed_on.mean, _LEAST_RATIO)
    return Gap(math.log(ratio), gap.variance + trust**2 * passed_on.variance)
