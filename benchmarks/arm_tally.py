"""What a program executed under QEMU, and what `llvm-mca` makes of its inner loops."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

LLVM_MC, LLVM_MCA = "llvm-mc-19", "llvm-mca-19"
_MULTIPLY = re.compile(r"(fmla|[su]dot|[su]mmla|[su]mlal|[su]mull)2?\s+v\d+(\.\w+)")
_BRANCH = re.compile(r"(b|bl|br|blr|ret|b\.\w+|[ct]bn?z)\b(?:.*#(-?\d+)$)?")
#: What goes to the stack is a register that did not fit, and counts against the loop.
_STORE = re.compile(r"st\w+\s(?!.*\[(sp|x29))")
#: Fewer are no register tile of a product.
_FEWEST_MULTIPLIES = 4


@dataclass(frozen=True)
class Loop:
    """Straight code that multiplies, stores no result, and ends in a branch to its start."""

    lines: tuple[str, ...]
    iterations: int

    @property
    def multiplies(self) -> tuple[str, ...]:
        return tuple(filter(_MULTIPLY.match, self.lines))

    def cycles(self, core: str) -> float:
        return self.iterations * _cycles(self.lines, core)

    def least_cycles(self, core: str) -> float:
        """What its multiplications alone would take, if none waited for another's result."""
        name, operands = self.multiplies[0].split(maxsplit=1)
        sources = re.sub(r"v\d+", "v0", operands).partition(",")[2]
        lanes = operands.partition(",")[0].partition(".")[2]
        free = tuple(f"{name} v{n}.{lanes},{sources}" for n in range(1, 25))
        return self.iterations * len(self.multiplies) * _cycles(free, core) / len(free)


@cache
def _cycles(lines: tuple[str, ...], core: str) -> float:
    command = [
        LLVM_MCA,
        "-mtriple=aarch64",
        f"-mcpu={core}",
        "-iterations=200",
        "-all-views=0",
        "-summary-view",
    ]
    report = subprocess.check_output(command, input="\n".join(lines), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 200


class Tally:
    """Of a file that `tally.c` wrote."""

    def __init__(self, path: Path) -> None:
        self.counts: Counter[int] = Counter()
        words = {}
        for line in path.read_text().splitlines():
            count, start, *block = (int(field, 16) for field in line.split())
            for address, word in zip(range(start, start + 4 * len(block), 4), block, strict=True):
                self.counts[address] += count
                words[address] = word
        source = "\n".join(" ".join(map(hex, word.to_bytes(4, "little"))) for word in words.values())
        command = [LLVM_MC, "--disassemble", "-triple=aarch64", "-mattr=+all"]
        listing = subprocess.check_output(command, input=source, text=True).splitlines()
        lines = (line.partition("//")[0].strip() for line in listing)
        self.lines = dict(zip(words, (line for line in lines if line and line[0] != "."), strict=True))

    def multiplier(self) -> str:
        """The multiplying instruction that ran most, with the lanes of its result."""
        counts: Counter[str] = Counter()
        for address, line in self.lines.items():
            if found := _MULTIPLY.match(line):
                counts[found[1] + found[2]] += self.counts[address]
        return counts.most_common(1)[0][0]

    def loops(self) -> Iterator[Loop]:
        for end, line in self.lines.items():
            if (branch := _BRANCH.match(line)) and int(branch[2] or 0) < 0:
                body = [self.lines.get(address, "b") for address in range(end + int(branch[2]), end, 4)]
                loop = Loop((*body, line), self.counts[end])
                is_plain = not any(_BRANCH.match(each) or _STORE.match(each) for each in body)
                if is_plain and len(loop.multiplies) >= _FEWEST_MULTIPLIES:
                    yield loop
