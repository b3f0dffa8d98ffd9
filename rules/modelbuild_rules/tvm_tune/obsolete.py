"""Finds the stored records that a model would have used, had the compiler or TVM not changed."""

from collections.abc import Collection, Sequence

from modelbuild_compiler.schedule.records import OTHER_RULE, OTHER_SCHEDULE
from modelbuild_rules.shared.schedules.entries import Entry, Hardware
from modelbuild_rules.shared.schedules.schedules_file import Schedules

_OTHER_ID = "the kernel of these shapes now has another layout or arithmetic, in this model and compiler"
_FUSED = "the kernel is now fused with its neighbour, and they are tuned as one"
#: A record that is stored under today's rule holds its kernel's place, and its count of trials.
IN_THE_WAY = f"{OTHER_SCHEDULE}. To tune the kernel anew, `modelbuild schedules remove` it"


def predecessors(
    stored: Schedules,
    hardware: Hardware,
    entries: Sequence[Entry],
    new: Sequence[Entry],
    fused: Collection[str],
) -> list[tuple[str, str]]:
    """The name of each record that stood for one of the `new` among a model's `entries`, and why it does not.

    The store serves all models, so a record whose id no longer occurs is known by its kernel's name alone.
    `fused` are the ids of the members of the new chains.
    """
    ids, new_ids, new_names = {e.kernel for e in entries}, {e.kernel for e in new}, {e.name for e in new}
    found = []
    for other, known in stored.items():
        if other.model_copy(update={"tvm": hardware.tvm}) != hardware:
            continue
        for entry in (entry for entry in known if entry.record):
            if entry.kernel in new_ids:
                reason = OTHER_RULE if other == hardware else f"it was measured with TVM {other.tvm}"
                found.append((entry.name, reason))
            elif entry.kernel not in ids and entry.kernel in fused:
                found.append((entry.name, _FUSED))
            elif entry.kernel not in ids and entry.name in new_names:
                found.append((entry.name, _OTHER_ID))
    return found
