"""Runs a built library: NumPy in, NumPy out. It needs neither the engine, the rules nor torch.

These names are public, and so are those of `api`, which is for rules. They load on first use, so that
probing the machine on every build does not import NumPy.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from modelbuild.runtime.model import Model, load
    from modelbuild.runtime.signature import ModelError

__all__ = ["Model", "ModelError", "load"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'modelbuild.runtime' has no attribute '{name}'")
    from modelbuild.runtime import model

    return getattr(model, name)
