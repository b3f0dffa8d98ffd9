"""The attributes and the steps of `checkpoint`."""

import re
from functools import partial
from typing import Annotated

from pydantic import AfterValidator, Field

from modelbuild.api import BadAttribute, Input, Output, Planning, Rule, SourcePath, Step
from modelbuild_rules.checkpoint.steps import DownloadArguments, ResolveArguments, VerifyArguments

#: `owner/name`, or the bare name of an early model.
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

_step = partial(Step, publish=False)


def _hub_id(text: str) -> str:
    if not HUB_ID.fullmatch(text):
        raise ValueError(f"expected a model's id, such as 'microsoft/resnet-18', but found '{text}'")
    return text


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
    hub: Annotated[str, AfterValidator(_hub_id)] | None = None
    """A model's id on the Hugging Face hub."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of `hub`. The default is `main`."""
    sha256: Annotated[str, AfterValidator(_sha256)] | None = None
    """The digest that the checkpoint must have."""

    def steps(self, planning: Planning) -> list[Step]:
        if self.hub and self.path:
            raise BadAttribute("hub", "a checkpoint has either `path` or `hub`, not both")
        if self.hub:
            revision = self.revision or "main"
            resolve = _step(
                "resolve",
                "modelbuild_rules.checkpoint.hub:resolve",
                args=ResolveArguments(hub=self.hub, revision=revision).json(),
                pin=f"{self.hub}@{revision}",
            )
            download = _step(
                "download",
                "modelbuild_rules.checkpoint.hub:download",
                args=DownloadArguments(hub=self.hub).json(),
                inputs={"commit": Output("resolve")},
            )
            return [resolve, download, self._verify("verify_download", Output("download"))]
        if not self.path:
            raise BadAttribute("path", "a checkpoint needs `path` (a file or folder) or `hub` (a model's id)")
        if self.revision:
            raise BadAttribute("revision", "`revision` goes with `hub`; pin a file's content with `sha256`")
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
