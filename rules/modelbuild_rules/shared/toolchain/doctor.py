"""What `modelbuild doctor` says that this machine lacks for linking."""

from collections.abc import Mapping
from typing import Any

from modelbuild.api import Finding
from modelbuild_rules.shared.toolchain import folder


def link(args: Mapping[str, Any]) -> list[Finding]:
    if folder.is_writable():
        return []
    return [Finding(f"the linker cannot write to {folder.tools_folder()}", folder.ADVICE)]
