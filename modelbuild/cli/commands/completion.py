"""Print a script that completes commands, flags and labels in your shell."""

import argparse
import contextlib

from modelbuild.cli import parsers
from modelbuild.cli.session import Session
from modelbuild.core.errors import Error

# Bash parts words at colons, so it is given only what follows the last one.
_SCRIPTS = {
    "bash": """\
_modelbuild() {
    local line=${COMP_LINE:0:COMP_POINT}
    local word=${line##* }
    mapfile -t COMPREPLY < <(modelbuild completion bash --line="$line" 2>/dev/null)
    if [[ $word == *:* && $COMP_WORDBREAKS == *:* ]]; then
        COMPREPLY=("${COMPREPLY[@]#"${word%:*}:"}")
    fi
    local i
    for i in "${!COMPREPLY[@]}"; do printf -v "COMPREPLY[i]" %q "${COMPREPLY[i]}"; done
}
complete -o default -F _modelbuild modelbuild""",
    "zsh": """\
_modelbuild() {
    local -a found=(${(f)"$(modelbuild completion zsh --line="${words[1,CURRENT]}" 2>/dev/null)"})
    compadd -a found || _files
}
compdef _modelbuild modelbuild""",
    "fish": "complete -c modelbuild -a '(modelbuild completion fish --line=(commandline -cp) 2>/dev/null)'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SCRIPTS)
    parser.add_argument("--line", help=argparse.SUPPRESS)


def run(args: argparse.Namespace, session: Session) -> int:
    if args.line is None:
        print(_SCRIPTS[args.shell])
        return 0
    *before, word = args.line.split(" ")
    with contextlib.suppress(Error):  # A broken build file has no labels to offer.
        for candidate in sorted(_candidates([text for text in before[1:] if text], word, session)):
            if candidate.startswith(word):
                print(candidate)
    return 0


def _candidates(before: list[str], word: str, session: Session) -> set[str]:
    if not before:
        return set(parsers.modules())
    parser = parsers.parser_for(before[0])[1]
    if verbs := parsers.verbs_of(parser):
        if len(before) == 1 or before[1] not in verbs:
            return set(verbs)
        parser = verbs[before[1]]
    if word.startswith("-"):
        return {
            flag
            for action in parser._actions
            if action.help != argparse.SUPPRESS
            for flag in action.option_strings
        }
    if word[:1] not in ("", "/", ":") or not any("label" in action.dest for action in parser._actions):
        return set()

    from modelbuild.analysis.graph import Analysis

    packages = Analysis(session.workspace, session.observer).packages
    labels = {*packages.under(""), *packages.groups}
    if word.startswith(":"):
        here = f"//{session.workspace.package}"
        return {label.removeprefix(here) for label in labels}
    return labels | {"//...", *(f"{label.partition(':')[0]}/..." for label in labels if label[2] != ":")}
