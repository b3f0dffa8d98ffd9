"""Measure, check or shrink the local cache."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from modelbuild.cache import housekeeping
from modelbuild.cli.session import Session
from modelbuild.core import sizes
from modelbuild.core.sizes import show_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("stats", help="say what it holds")
    verbs.add_parser("verify", help="read everything and remove what is damaged; exit 1 if anything was")
    collect = verbs.add_parser("gc", help="evict the least recently used results, but never tuned schedules")
    collect.add_argument(
        "--max-size",
        type=_parsed(sizes.size),
        metavar="SIZE",
        help="such as 5GB (default: the cache's limit)",
    )
    collect.add_argument(
        "--max-age", type=_parsed(sizes.age), metavar="AGE", help="since last use, such as 30d"
    )
    for verb in verbs.choices.values():
        verb.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace, session: Session) -> int:
    cache, limit, code = session.cache, session.workspace.cache_limit(), 0
    document: dict[str, Any]
    if args.verb == "stats":
        stats = housekeeping.stats(cache)
        document = {"folder": cache.folder, "limit": limit, **stats._asdict()}
        text = (
            f"{cache.folder}\n  {stats.results} results in {stats.files} files: {show_size(stats.bytes)} "
            f"of at most {show_size(limit)}\n"
            f"  {stats.records} records (tuned schedules): {show_size(stats.record_bytes)}, never evicted"
        )
    elif args.verb == "verify":
        damage = housekeeping.verify(cache)
        document, code = {"damaged": damage._asdict()}, int(any(damage))
        text = "the cache is sound"
        if any(damage):
            text = (
                f"removed {damage.files} damaged files and {damage.results} incomplete results, which "
                f"the next build makes again; set aside {damage.records} damaged records"
            )
    else:
        evicted, freed = housekeeping.collect(
            cache, limit if args.max_size is None else args.max_size, args.max_age
        )
        document, text = (
            {"evicted": evicted, "freed_bytes": freed},
            f"evicted {evicted} results and freed {show_size(freed)}",
        )
    print(json.dumps(document) if args.json else text)
    return code


def _parsed(parse: Callable[[str], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
