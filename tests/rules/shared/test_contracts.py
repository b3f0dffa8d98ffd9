"""Typed arguments and results, and the JSON that the engine carries for them."""

import json
import subprocess
import sys
from dataclasses import dataclass
from unittest.mock import Mock, call

import pytest

from modelbuild.runtime import api
from modelbuild_rules.shared.checks.steps import CheckArguments, Limits
from modelbuild_rules.shared.contracts import Count, Measured, Results
from modelbuild_rules.tvm_library.steps import RunArguments


def test_arguments_survive_json_under_the_names_that_users_know():
    device = api.Device("pi", "aarch64-linux-gnu", "cortex-a55", ("+dotprod",))
    args = RunArguments(device=device, dims={"batch": 2}, check=Limits(atol=0.0))
    carried = json.loads(json.dumps(args.json()))
    assert carried.keys() == {"device", "dims", "check"}
    assert carried["check"] == {"atol": 0.0}
    assert RunArguments.parse(carried) == args
    assert CheckArguments.parse(carried).check == args.check


def test_each_result_is_reported_as_its_type_says():
    @dataclass(frozen=True, kw_only=True)
    class Found(Results):
        size: int = 0
        absent: int | None = None
        time: Measured[float] = 1.5
        optional_time: Measured[float] | None = 2.5
        work: Count

    context = Mock()
    Found(work=Count(3, when_cached=1)).report(context)
    assert context.mock_calls == [
        call.metric("size", 0),
        call.measurement("time", 1.5),
        call.measurement("optional_time", 2.5),
        call.count("work", 3, when_cached=1),
    ]


@pytest.mark.parametrize("name", api.__all__)
def test_every_public_name_of_the_runtime_loads(name):
    assert getattr(api, name) is not None


def test_probes_import_nothing_heavy():
    script = "import sys; from modelbuild_rules.shared.devices import probes as p; p.host()"
    script += "; p.runner('wasm32-wasi')"
    loaded = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"], text=True)
    assert not {"numpy", "pydantic", "tvm_ffi", "dataclasses"} & set(loaded.split())
