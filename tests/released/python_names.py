"""Prints the public Python of the modelbuild that this interpreter has, one promise a line."""

import inspect

import pydantic

import modelbuild.api
import modelbuild.runtime

#: Users are handed these, and never construct them.
HANDED_OUT = {"Context", "Model", "Planning", "Records", "Session"}
#: Classes that have further members, for the engine's own use.
DOCUMENTED = {"Session": {"root", "at", "build", "describe", "perform", "records"}, "Step": set()}


def parameters(name, function):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(listed):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} as argument {position + 1}"
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} by name"
    needed = (
        p.name for p in listed if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    )
    yield f"{name} needs only ({', '.join(needed)})"


def members(name, kind):
    if issubclass(kind, Exception):
        yield from (
            f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if base.__module__ == "builtins"
        )
    elif issubclass(kind, pydantic.BaseModel):
        yield from (f"{name}.{field}" for field in kind.model_fields)
    elif kind.__name__ not in HANDED_OUT:
        yield from parameters(name, kind)
    own = {member for member in dir(kind) if member[0] != "_"} - {*dir(pydantic.BaseModel), *dir(Exception)}
    for member in own & DOCUMENTED.get(kind.__name__, own):
        yield f"{name}.{member}"
        if inspect.isfunction(getattr(kind, member)):
            yield from parameters(f"{name}.{member}", getattr(kind, member))


def promises():
    for module in (modelbuild.api, modelbuild.runtime):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)


if __name__ == "__main__":
    print(*promises(), sep="\n")
