"""Weights that were saved from reparametrized layers load into the plain class, or say why not."""

import pytest
import torch
from torch import nn
from torch.nn import utils
from torch.nn.utils import parametrizations, prune

from modelbuild.api import ActionError
from modelbuild_rules.onnx.loading import load_weights

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

KINDS = {
    "old weight_norm": utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "weight_norm of the last axis": lambda layer: parametrizations.weight_norm(layer, dim=2),
    "weight_norm of all": lambda layer: utils.weight_norm(layer, dim=None),
    "old spectral_norm": utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


def plain():
    return nn.Sequential(nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 4, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_class_computes_the_same(kind):
    torch.manual_seed(0)
    trained, x = nn.Sequential(*map(KINDS[kind], plain())), torch.randn(2, 3, 5)
    trained(x).sum().backward()
    torch.optim.SGD(trained.parameters(), 0.01).step()
    model = plain()
    assert load_weights(model, dict(trained.eval().state_dict())).weights_folded == ["0.weight", "1.weight"]
    torch.testing.assert_close(model(x), trained(x))


def test_other_mismatches_name_the_cause():
    with pytest.raises(ActionError, match="Apply the same parametrization"):
        load_weights(nn.Linear(3, 3), dict(parametrizations.orthogonal(nn.Linear(3, 3)).state_dict()))
    with pytest.raises(ActionError, match="saved from a plain one"):
        load_weights(parametrizations.weight_norm(nn.Linear(3, 3)), dict(nn.Linear(3, 3).state_dict()))
