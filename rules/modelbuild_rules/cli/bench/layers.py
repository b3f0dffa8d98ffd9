"""A profile for people: as a table, and as the bars that `modelbuild report` draws."""

from collections import defaultdict
from collections.abc import Sequence

from modelbuild_rules.cli.bench.steps import LayerFigures, Profile

_WIDEST_NAME = 56


def profile_table(profile: Profile) -> str:
    """Each layer in the order that it runs, then the sum for each kind of kernel."""
    kinds: dict[str, list[LayerFigures]] = defaultdict(list)
    for layer in profile.layers:
        kinds[layer.kernel.partition(" ")[0]].append(layer)
    slowest_first = sorted(kinds.items(), key=lambda item: -sum(layer.ms for layer in item[1]))
    rows = [(_shortened(layer.name), [layer], f"{layer.bound:<8}{layer.kernel}") for layer in profile.layers]
    sums = [(f"{len(layers)} × {kind}", layers, "") for kind, layers in slowest_first]
    sums.append((f"all {len(profile.layers)}", profile.layers, ""))
    width = max(len(name) for name, _, _ in [*rows, *sums, ("layer", [], "")])
    digits = 3 if profile.ms >= 1 else 5
    lines = [f"{'layer':<{width}}{'ms':>10}{'time':>8}{'peak':>6}  of      kernel"]
    for block in (rows, sums):
        lines += [f"{name:<{width}}{_cells(layers, digits)}  {rest}".rstrip() for name, layers, rest in block]
        lines.append("")
    return "\n".join([*lines, _peaks(profile)])


def profile_bars(profile: Profile) -> list[tuple[str, float, float, str]]:
    """As `MetricBars` takes them."""
    return [
        (layer.name, layer.ms / 1000, layer.share_of_peak, f"of the {layer.bound} peak: {layer.kernel}")
        for layer in profile.layers
    ]


def _cells(layers: Sequence[LayerFigures], digits: int) -> str:
    ms, share = sum(layer.ms for layer in layers), sum(layer.share_of_time for layer in layers)
    at_peak = sum(layer.ms * layer.share_of_peak for layer in layers)
    return f"{ms:>10,.{digits}f}{share:>8.1%}{at_peak / (ms or 1):>6.0%}"


def _shortened(name: str) -> str:
    """The end of a name tells the most. It is the user's text, and may hold anything."""
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _WIDEST_NAME else f"…{name[1 - _WIDEST_NAME :]}"


def _peaks(profile: Profile) -> str:
    peak = profile.peak
    arithmetic = f"{peak.fp32_gops:,.0f} billion fp32 operations a second"
    arithmetic += f", and {peak.int8_gops:,.0f} billion in int8" if peak.int8_gops else ""
    rates = (f"{rate:,.0f} from {_size(int(size))}" for size, rate in peak.gb_per_second.items())
    return f"This machine's peak: {arithmetic}.\nIt reads, in GB/s: {', '.join(rates)}."


def _size(count: int) -> str:
    return f"{count >> 20} MiB" if count >> 20 else f"{count >> 10} KiB"
