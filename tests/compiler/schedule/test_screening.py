"""Greedy tokens from screened logits, with weights that their upper halves would rank wrongly."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from compiler.graphs import build
from modelbuild.api import ActionError
from modelbuild.runtime import load
from modelbuild_compiler.feedback import Feedback, Generation
from modelbuild_compiler.schedule import screening
from modelbuild_rules.shared.libraries import guest
from modelbuild_rules.shared.toolchain import programs
from modelbuild_rules.tvm_library.sequences import check_greedy_tokens

WIDTH, VOCABULARY = 75, 403
GRAPH = f"""<ir_version: 9, opset_import: ["": 20]>
net (int64[1, tokens] input_ids, float[1, past, {WIDTH}] before)
 => (float[1, 1, {VOCABULARY}] logits, float[1, ?, {WIDTH}] after) {{
    words = Gather(table, input_ids)
    after = Concat<axis = 1>(before, words)
    axes = Constant<value_ints = [1]>()
    total = ReduceSum(after, axes)
    hidden = Sin(total)
    matrix = Transpose(table)
    product = MatMul(hidden, matrix)
    shifted = Add(product, bias)
    factor = Constant<value_float = FACTOR>()
    logits = Mul(shifted, factor)
}}"""


def weights(relatives):
    """Rows come in families that differ by less than their upper halves can show."""
    random = np.random.default_rng(0)
    families = random.standard_normal((VOCABULARY, WIDTH))[np.arange(VOCABULARY) // relatives]
    table = families * (1 + random.uniform(-0.004, 0.004, families.shape))
    return {"table": table.astype("float32"), "bias": random.normal(0, 0.01, VOCABULARY).astype("float32")}


def generator(folder, values, factor=0.5, separate=False, device="host", **settings):
    model = onnx.parser.parse_model(GRAPH.replace("FACTOR", str(factor)))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, name) for name, v in values.items())
    generation = Generation(tokens="input_ids", vocabulary=VOCABULARY, positions=64, **settings)
    Feedback({"before": "after"}, generation).store(model)
    return build(model, folder, device, separate)[0], generation


def greedy(values, tokens, factor=0.5, penalty=1.0, suppressed=()):
    tokens, table = list(tokens), values["table"].astype("float64")
    for _ in range(12):
        logits = (table @ np.sin(table[tokens].sum(0)) + values["bias"]) * factor
        seen = list(set(tokens))
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        logits[list(suppressed)] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens[-12:]


@pytest.mark.parametrize(
    ("relatives", "options"),
    [(9, {}), (9, {"separate": True}), (VOCABULARY, {}), (9, {"factor": -0.5})],
    ids=["few candidates", "separate", "too many candidates", "a formula that reverses the order"],
)
def test_greedy_tokens_are_exact(tmp_path, relatives, options):
    values, suppressed = weights(relatives), list(range(0, VOCABULARY, 3))
    generator(tmp_path, values, repetition_penalty=1.001, suppressed=suppressed, **options)
    model = load(tmp_path)
    for prompt in np.random.default_rng(1).integers(0, VOCABULARY, (8, 3)):
        found = model.generate(input_ids=prompt, max_new_tokens=12)[0].tolist()
        assert found == greedy(values, prompt, options.get("factor", 0.5), 1.001, suppressed)


def test_on_arm_and_in_node(tmp_path):
    values, prompt = weights(9), [1, 17, 42, 8, 63]
    manifest, _ = generator(arm := tmp_path / "arm", values, device="raspberry-pi-5")
    shutil.copy(Path(__file__).parents[2] / "rules/generation/generate.c", arm)
    command = [*guest.launcher(manifest.device), programs.compile_program("generate", manifest, arm)]
    printed = subprocess.check_output(command, cwd=arm, text=True).splitlines()[0]
    assert list(map(int, printed.split())) == greedy(values, prompt)

    generator(wasm := tmp_path / "wasm", values, device="wasm")
    script = f"""const model = await (await import("./model.mjs")).load();
        console.log(JSON.stringify(model.generate({{ input_ids: {prompt}, max_new_tokens: 12 }})));"""
    printed = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=wasm)
    assert json.loads(printed) == greedy(values, prompt)


def test_a_tied_table_is_stored_once(tmp_path):
    values = weights(9)
    generator(tmp_path, values)
    image, bits = (tmp_path / "model.so").read_bytes(), values["table"].view("uint32")
    assert image.count((bits >> 16).astype("uint16").tobytes()) == 1
    assert values["table"][0].tobytes() not in image


def test_the_check_sees_bounds_that_are_too_tight(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "_squared_error", lambda depth, *halves: screening._joined(*halves) * 0)
    manifest, generation = generator(tmp_path, weights(9))
    with pytest.raises(ActionError, match="greedy tokens are"):
        check_greedy_tokens(tmp_path, manifest, generation, {"input_ids": np.array([[5]])})
