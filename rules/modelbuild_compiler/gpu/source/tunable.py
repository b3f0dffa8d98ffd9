"""A GPU kernel and its decisions: which of TVM's schedule rules it takes, and with what sizes."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.s_tir.dlight import gpu

from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN, CompileError
from modelbuild_compiler.gpu.nests import SLOW_ITERATIONS, is_serial, nests_for_threads
from modelbuild_compiler.gpu.source.loops import PlainLoops
from modelbuild_compiler.gpu.source.lowering import (
    MOST_THREADS,
    can_launch,
    cuda_target,
    finish,
    fits_a_grid,
    fuse,
)
from modelbuild_compiler.schedule.context import Chooser, by_rule
from modelbuild_compiler.schedule.fallback import iterations
from modelbuild_compiler.target.machine import Machine

#: The first that applies is the rule's. Records name them by position, so new ones go last.
_METHODS: tuple[Any, ...] = (
    gpu.Matmul,
    gpu.GEMV,
    gpu.Reduction,
    gpu.GeneralReduction,
    gpu.Fallback,
    PlainLoops,
)
#: Fields of `gpu.Matmul.Config`. The largest tile needs 34 KiB of shared memory in float32.
_TILES = {
    "block_size_x": (8, 16),
    "block_size_y": (8, 16),
    "micro_size_x": (2, 4, 8),
    "micro_size_y": (2, 4, 8),
    "micro_size_k": (8, 16, 32),
}
_THREADS = (64, 128, 256, 512, MOST_THREADS)


class GpuKernel:
    def __init__(self, function: tirx.PrimFunc, name: str, inputs: int, calls: int, machine: Machine) -> None:
        self._function, self._name, self._inputs, self._machine = function, name, inputs, machine
        self.calls = calls
        self.id = _digest(function)
        self.description = f"{name} {'x'.join(str(int(n)) for n in function.params[-1].shape)}"

    @property
    def is_serial(self) -> bool:
        """Whether one thread would run a long loop."""
        if _METHODS[self._methods[0]] is not PlainLoops or iterations(self._function) < SLOW_ITERATIONS:
            return False
        return any(map(is_serial, nests_for_threads(self._function)[1]))

    def to_json(self) -> dict[str, Any]:
        function = tvm.ir.save_json(self._function)
        return {"function": function, "name": self._name, "inputs": self._inputs, "calls": self.calls}

    @classmethod
    def from_json(cls, document: Mapping[str, Any], machine: Machine) -> "GpuKernel":
        function = tvm.ir.load_json(document["function"])
        return cls(function, document["name"], document["inputs"], document["calls"], machine)

    def decide(self, chooser: Chooser) -> dict[str, int]:
        decisions = {"method": chooser("method", self._methods, self._methods[0])}
        method = _METHODS[decisions["method"]]
        if method is gpu.Matmul:
            usual = gpu.Matmul().get_configs(cuda_target(self._machine))
            decisions |= {name: chooser(name, sizes, getattr(usual, name)) for name, sizes in _TILES.items()}
        elif method is gpu.Fallback:
            decisions["threads"] = chooser("threads", _THREADS, 256)
        return decisions

    def schedule(self, decisions: Mapping[str, int]) -> tirx.PrimFunc | None:
        """None if the method does not apply."""
        target = cuda_target(self._machine, decisions.get("threads", MOST_THREADS))
        rule = _METHODS[decisions["method"]]()
        if tiles := {name: decisions[name] for name in _TILES if name in decisions}:
            config = dataclasses.replace(rule.get_configs(target), **tiles)
            rule.get_configs = lambda _: config
        with target:
            found = rule.apply(self._function, target, False)
        return None if found is None else found.mod["main"].with_attr("tirx.is_scheduled", True)

    def code(self, decisions: Mapping[str, int]) -> str:
        return _digest(self.schedule(decisions))

    def rule_code(self) -> str:
        return self.code(self.decide(by_rule))

    def earlier_rule_codes(self) -> Iterator[str]:
        return iter(())

    def module(self, decisions: Mapping[str, int]) -> tvm.IRModule:
        """A model of this one kernel, without parameters."""
        builder = relax.BlockBuilder()
        kernel = builder.add_func(self.schedule(decisions), "kernel")
        types = [relax.TensorType(buffer.shape, str(buffer.dtype)) for buffer in self._function.params]
        inputs = [relax.Var(f"input{index}", kind) for index, kind in enumerate(types[: self._inputs])]
        with builder.function("main", inputs):
            builder.emit_func_output(builder.emit(relax.call_tir(kernel, inputs, types[self._inputs :])))
        with builder.function("transform_params", []):
            builder.emit_func_output(relax.Tuple([]))
        return builder.get()

    def compile(self, decisions: Mapping[str, int]) -> relax.VMExecutable:
        return finish(self.module(decisions), self._machine)

    def sample(self, seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Inputs, and no parameters. Any float may be under a root, and any wide integer may be an index."""
        random, inputs = np.random.RandomState(seed), []
        for buffer in self._function.params[: self._inputs]:
            shape, dtype = [int(size) for size in buffer.shape], np.dtype(str(buffer.dtype))
            high = 0.2 if dtype.kind == "f" else 8 if dtype.itemsize == 1 else 0
            inputs.append(np.asarray(random.uniform(high / 100, high, shape)).astype(dtype))
        return inputs, []

    @cached_property
    def _methods(self) -> tuple[int, ...]:
        *rules, last = range(len(_METHODS))
        if usable := tuple(filter(self._fits, rules)) or tuple(filter(self._fits, [last])):
            return usable
        raise CompileError(f"{SOURCE_FORM} has no schedule for the kernel {self.description}. {USE_A_CUBIN}")

    def _fits(self, method: int) -> bool:
        """Outside its pattern, a rule may fail in any way, or give code that no GPU can launch."""
        try:
            function = self.schedule({"method": method})
            return function is not None and can_launch(function, self._machine)
        except Exception:
            return False


def kernels_in(fused: tvm.IRModule, machine: Machine) -> dict[tvm.ir.GlobalVar, GpuKernel]:
    """The kernel of each function that needs a schedule. Functions of one structure share theirs."""
    found: dict[tvm.ir.GlobalVar, GpuKernel] = {}
    distinct: dict[str, GpuKernel] = {}

    def visit(call: Any) -> None:
        if not isinstance(call, relax.Call) or call.op != tvm.ir.Op.get("relax.call_tir"):
            return
        name, function = call.args[0], fused[call.args[0]]
        title = re.sub(r"^fused_|\d+(?=_|$)", "", name.name_hint)
        if "tirx.is_scheduled" in function.attrs:
            if not fits_a_grid(function):
                raise CompileError(f"{SOURCE_FORM} cannot launch {title} on this many rows. {USE_A_CUBIN}")
        else:
            kernel = GpuKernel(function, title, len(call.args[1].fields), 0, machine)
            found[name] = distinct.setdefault(kernel.id, kernel)
            found[name].calls += 1

    relax.analysis.post_order_visit(fused["main"], visit)
    return found


def gpu_kernels(module: tvm.IRModule, machine: Machine) -> list[GpuKernel]:
    """The distinct kernels of a high-level module's `main`."""
    return list(dict.fromkeys(kernels_in(fuse(module, machine), machine).values()))


def _digest(function: tirx.PrimFunc) -> str:
    """Blind to names, and equal in every process."""
    return f"{tvm_ffi.structural_hash(function) % 2**64:016x}"
