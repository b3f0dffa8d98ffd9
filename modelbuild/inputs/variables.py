"""Environment variables as inputs.

No hook sees C code or another program read a variable, nor what becomes of a copy of them all. So when
either may have happened, the variables that count are those whose names the user's code spells.
"""

import os
import re
from collections.abc import Iterable, Mapping

from modelbuild.core import digests

#: These say who runs a build and where, and not what it computes.
_AMBIENT = re.compile(
    r"""
    _ | CI | HOME | (OLD)?PWD | PATH | SHELL | SHLVL | USER(NAME)? | LOGNAME | L?NAME | HOST(NAME)? | TZ
    | TE?MP(DIR)? | LANG(UAGE)? | \w*TERM(_\w+|INFO\w*|CAP)? | COLUMNS | LINES | DISPLAY | EDITOR | PAGER
    | \w*COLORS? | VIRTUAL_ENV\w* | PYTHON(PATH|HOME|USERBASE|STARTUP|PYCACHEPREFIX|TZPATH) | NETRC
    | (LC|LD|XDG|SSH|SSL|DBUS|CONDA|PIP|UV|PYTEST|MODELBUILD|GITHUB|GITLAB|RUNNER|CI|SLURM|KUBERNETES)_\w+
    | (AWS|AZURE|GOOGLE|HF|HUGGINGFACE|HUGGING_FACE|TQDM|JUPYTER|VSCODE|KMP)_\w+ | MPLCONFIGDIR | DO_NOT_TRACK
    | (TORCH|CUDA|ROCM|JAVA)_(HOME|PATH)
    | \w+_(PROXY|CA_BUNDLE|CACHE|CACHE_DIR|NUM_THREADS|VISIBLE_DEVICES|TELEMETRY|TOKEN|PASSWORD|API_KEY)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_ambient(name: str) -> bool:
    """Such a variable counts only when the user's Python itself reads it by name."""
    return _AMBIENT.fullmatch(name) is not None


def hidden(value: str | None) -> str | None:
    """Variables may hold secrets, so only their digests are stored."""
    return None if value is None else digests.of_bytes(os.fsencode(value))


def spelled(text: str, environ: Iterable[str]) -> set[str]:
    """The words that could be variables' names: in capitals, after a `$`, or set now in whatever case."""
    words = set(re.findall(r"\w+", text, re.ASCII))
    folded = {word.upper() for word in words}
    return {
        *(word for word in words if word.isupper()),
        *re.findall(r"\$\{?([A-Za-z_]\w*)", text, re.ASCII),
        *(name for name in environ if name.upper() in folded),
    }


def stamp(word: str) -> str:
    """Stands for a word, since code and command lines may hold secrets too."""
    return digests.hex_of(os.fsencode(word))[:8]


def matching(stamps: Iterable[str], environ: Mapping[str, str]) -> dict[str, str | None]:
    """The variables that these words name. A word that ends in `_` names all that begin with it."""
    wanted = set(stamps)
    return {
        name: hidden(value)
        for name, value in sorted(environ.items())
        if any(stamp(name[: end.end()]) in wanted for end in re.finditer("_|$", name))
        and not is_ambient(name)
    }
