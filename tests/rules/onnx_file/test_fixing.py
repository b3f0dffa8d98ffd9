"""Inputs that become constants, and random draws that become repeatable."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from modelbuild.api import ActionError
from modelbuild.runtime import load
from modelbuild_rules.onnx_file.draws import seed_draws
from modelbuild_rules.onnx_file.fixing import fixed_values
from rules.support import Net, Project, infer, normal


def noisy():
    """x * gain + sr + noise."""
    net = Net(x=[1, "n"], gain=[1], sr=[])
    net.inputs[2].type.tensor_type.elem_type = TensorProto.INT64
    clean = net.node("Add", "clean", net.node("Mul", "loud", "x", "gain"), net.node("Cast", "f", "sr", to=1))
    return net.model(net.node("Add", "y", clean, net.node("RandomNormalLike", "noise", "x")), clean)


def test_a_library_with_fixed_inputs_draws_what_its_graph_does(tmp_path):
    project = Project(tmp_path)
    model = project.add_graph("model", noisy(), fix={"gain": 2, "sr": 8}, seed=1)
    project.add_graph("other", noisy(), fix={"gain": [2.0], "sr": 8}, seed=2)
    project.add("library", "tvm_library", model=model, device="host", dims={"n": {"max": 4000}})
    project.make().metrics("library")
    x = normal(1, 3000)
    found = load(project / "out/library")(x=x)
    np.testing.assert_allclose(found["clean"], 2 * x + 8, atol=1e-5)
    np.testing.assert_allclose(found["y"], project.infer("model", x=x)["y"], atol=1e-4)
    assert np.std(found["y"] - found["clean"]) == pytest.approx(1, abs=0.05)
    assert np.std(found["y"] - project.infer("other", x=x)["y"]) == pytest.approx(2**0.5, abs=0.07)


@pytest.mark.parametrize(
    ("fix", "words"),
    [
        ({"gian": 1}, "Did you mean 'gain'"),
        ({"sr": 0.5}, r"'sr' is int64\[\], which cannot hold 0.5"),
        *(({"gain": value}, "cannot hold") for value in ("1", [1, 2], [[1], []], 1e40, {"a": 1})),
        ({"x": 1}, "cannot hold"),
        ({"x": [[1]], "gain": 1, "sr": 1}, "no input"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(fix, words):
    with pytest.raises(ActionError, match=words):
        fixed_values(noisy().graph, fix)


def test_draws_keep_their_distributions_and_are_independent():
    from scipy import stats

    net, shape = Net(x=[200, 100]), [200, 100]
    wanted = {
        net.node("RandomNormal", "a", shape=shape, mean=3.0, scale=2.0): stats.norm(3, 2),
        net.node("RandomNormalLike", "b", "x"): stats.norm(),
        net.node("RandomUniform", "c", shape=shape, low=-1.0, high=4.0): stats.uniform(-1, 5),
        net.node("RandomUniformLike", "d", "x", dtype=TensorProto.DOUBLE): stats.uniform(),
    }
    proto = net.model(*wanted, net.node("Bernoulli", "e", "x"))
    assert seed_draws(proto, 0) == 5
    onnx.checker.check_model(proto, full_check=True)
    found = infer(proto.SerializeToString(), {"x": np.full(shape, 0.2, np.float32)})
    for name, distribution in wanted.items():
        assert stats.kstest(found[name].ravel(), distribution.cdf).pvalue > 0.001, name
    assert found["e"].mean() == pytest.approx(0.2, abs=0.01)
    series = [np.roll(array.ravel(), lag) for array in found.values() for lag in (0, 1, 2, 100)]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.035


def test_a_draw_in_a_loop_is_refused():
    net = Net(x=[2])
    body = helper.make_graph([helper.make_node("RandomNormalLike", ["x"], ["n"])], "body", [], [])
    with pytest.raises(ActionError, match="each turn of 'y/Loop'"):
        seed_draws(net.model(net.node("Loop", "y", "", "", body=body)), 0)
