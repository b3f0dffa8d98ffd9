"""The attributes and the steps of `checkpoint`."""

import re
from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from modelbuild.api import BadAttribute, Input, Output, Planning, Rule, SourcePath, Step
from modelbuild_rules.checkpoint.steps import DownloadArguments, VerifyArguments
from modelbuild_rules.shared.checkpoints.hub import resolve_step, valid_id, valid_path

_step = partial(Step, publish=False)


def _sha256(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError(f"expected the 64 hexadecimal digits that sha256sum prints, but found '{text}'")
    return digest


class Checkpoint(Rule):
    """A saved model's files, from a path or from the Hugging Face hub."""

    rule = "checkpoint"
    provides = "checkpoint"

    path: SourcePath | None = None
    """A file, or the folder of a sharded or distributed checkpoint."""
    hub: Annotated[str, AfterValidator(valid_id)] | None = None
    """A model's id on the Hugging Face hub."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of `hub`. The default is `main`."""
    subfolder: Annotated[str, AfterValidator(valid_path)] | None = None
    """The folder of `hub` that holds the checkpoint. The default is its top."""
    sha256: Annotated[str, AfterValidator(_sha256)] | None = None
    """The digest that the checkpoint must have."""

    def steps(self, planning: Planning) -> list[Step]:
        if self.hub and self.path:
            raise BadAttribute("hub", "a checkpoint has either `path` or `hub`, not both")
        if self.hub:
            download = _step(
                "download",
                "modelbuild_rules.checkpoint.download:download",
                args=DownloadArguments(hub=self.hub, subfolder=self.subfolder).json(),
                inputs={"commit": Output("resolve")},
            )
            resolve = resolve_step(self.hub, self.revision)
            return [resolve, download, self._verify("verify_download", Output("download"))]
        if not self.path:
            raise BadAttribute("path", "a checkpoint needs `path` (a file or folder) or `hub` (a model's id)")
        if self.revision:
            raise BadAttribute("revision", "`revision` goes with `hub`; pin a file's content with `sha256`")
        if self.subfolder:
            raise BadAttribute("subfolder", "`subfolder` goes with `hub`; write the folder in `path`")
        if f"/{self.path.path}".endswith((".index.json", "/.metadata")):
            raise BadAttribute("path", "name the folder that holds this index, so that every shard is hashed")
        return [self._verify("verify", self.path)]

    def _verify(self, function: str, files: Input) -> Step:
        """Makes `files` the target's outputs, without a copy."""
        return _step(
            "verify",
            f"modelbuild_rules.checkpoint.digest:{function}",
            args=VerifyArguments(sha256=self.sha256).json(),
            inputs={"path": files},
            links=["path"],
            forward=["path"],
        )
