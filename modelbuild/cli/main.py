"""The `modelbuild` command: runs a sub-command, and turns failures into messages and exit codes."""

import atexit
import gc
import importlib
import json
import os
import signal
import sys

from modelbuild.cli.streams import accept_any_text
from modelbuild.core.errors import Error, MachineError, machine_error


def main() -> int:
    arguments = sys.argv[1:]
    # A large graph is many small objects and no garbage, at the end least of all.
    gc.set_threshold(2_000_000, 50, 50)
    atexit.register(gc.freeze)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    accept_any_text()
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _fail("interrupted", 130, arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as problem:
        error = machine_error(problem)
        return _fail(str(error), error.exit_code, arguments)


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or [""]
    if name == "--version":
        from importlib import metadata

        print(f"modelbuild {metadata.version('modelbuild')}")
        return 0
    _require_linux()
    # These import what only Linux has.
    from modelbuild.cli import parsers
    from modelbuild.cli.progress import progress_for
    from modelbuild.cli.session import Session, Settings

    if name in ("", "-h", "--help", "help"):
        print(_overview(parsers.modules()), file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    command, parser = parsers.parser_for(name)
    args = parser.parse_args(rest) if parsers.verbs_of(parser) else parser.parse_intermixed_args(rest)
    settings = Settings(*(getattr(args, field, None) for field in Settings._fields))
    return int(command.run(args, Session(settings, progress_for(sys.stderr))))


def _require_linux() -> None:
    if sys.platform != "linux":
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise MachineError(
            f"modelbuild builds only on Linux, and this is {system}. "
            "Run it in a Linux container, or on Windows under WSL 2."
        )


def _overview(modules: dict[str, str]) -> str:
    lines = [
        "usage: modelbuild COMMAND [--help] …",
        "",
        "Builds ML models, rebuilding only what is stale.",
        "",
    ]
    for name, module in modules.items():
        lines.append(f"  {name:<12}{(importlib.import_module(module).__doc__ or ' ').splitlines()[0]}")
    return "\n".join(lines)


def _fail(message: str, code: int, arguments: list[str]) -> int:
    print(f"error: {message}", file=sys.stderr)
    if "--json" in arguments:
        print(json.dumps({"targets": {}, "error": message}))
    return code
