"""What LLVM knows about processors, and a `Machine` as its target."""

from tvm.target import Target, codegen

from modelbuild_compiler.target.machine import Machine


def host_cpu() -> str:
    return codegen.llvm_get_system_cpu()


def known_cpus(triple: str) -> list[str]:
    return [str(name) for name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))]


def is_known_cpu(cpu: str, triple: str) -> bool:
    return bool(codegen.llvm_is_valid_cpu(cpu, triple))


def cpu_target(machine: Machine) -> Target:
    """The LLVM target of the machine's CPU."""
    cpu = host_cpu() if machine.cpu in ("", "native") else machine.cpu
    options = {"kind": "llvm", "mtriple": machine.triple, "mcpu": cpu, "num-cores": machine.cores}
    if machine.triple.startswith("wasm32"):
        options["vector-width"] = 128  # TVM would guess as much, with a warning.
    return Target(options | ({"mattr": list(machine.features)} if machine.features else {}))


def enabled_features(machine: Machine) -> set[str]:
    """Those that the machine's CPU implies, as its `features` amend them."""
    return set(codegen.llvm_get_cpu_features(cpu_target(machine)))
