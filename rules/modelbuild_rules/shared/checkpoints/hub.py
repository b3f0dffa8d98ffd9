"""Files from the Hugging Face hub: a revision is resolved once, and files are fetched by commit."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError, Context, MachineError, Step
from modelbuild_rules.shared.checkpoints import layout
from modelbuild_rules.shared.contracts import Arguments, Results
from modelbuild_rules.shared.sha256 import sha256_of

#: `owner/name`, or the bare name of an early model.
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True, kw_only=True)
class ResolveArguments(Arguments):
    hub: str
    revision: str


@dataclass(frozen=True, kw_only=True)
class ResolveResults(Results):
    commit: str


def valid_id(text: str) -> str:
    if not HUB_ID.fullmatch(text):
        raise ValueError(f"expected a model's id, such as 'microsoft/resnet-18', but found '{text}'")
    return text


def valid_path(text: str) -> str:
    """A place in a repository, in its plain spelling."""
    plain = posixpath.normpath(text)
    if plain.split("/")[0] in ("", ".", "..") or "\0" in plain:
        raise ValueError(f"expected a path inside the model's repository, but found '{text}'")
    return plain


def resolve_step(model: str, revision: str | None) -> Step:
    """A step that takes its output as the input `commit` can call `Snapshot.of`."""
    args = ResolveArguments(hub=model, revision=revision or "main")
    return Step("resolve", f"{__name__}:resolve", args.json(), pin=f"{model}@{args.revision}", publish=False)


def resolve(context: Context) -> None:
    """Writes the commit to a file, so that the download is keyed on it however it was named."""
    args = ResolveArguments.of(context)
    commit = resolve_commit(args.hub, context.pinned or args.revision)
    context.pin(commit)
    ResolveResults(commit=commit).report(context)
    (context.out / "commit").write_text(commit)


def resolve_commit(model: str, revision: str) -> str:
    if _COMMIT.fullmatch(revision):
        return revision
    with _hub(model, revision) as api:
        commit = str(api.model_info(model, revision=revision).sha)
    if not _COMMIT.fullmatch(commit):
        raise ActionError(f"the hub named no commit for revision '{revision}' of {model}.")
    return commit


class Snapshot:
    """A model's repository at one commit, or a subfolder of it.

    Its files are fetched into `folder`, or else into the cache of the hub's client.
    """

    def __init__(self, model: str, commit: str, folder: Path | None, subfolder: str | None = None) -> None:
        self._model, self._commit, self._folder = model, commit, folder
        self._prefix = f"{subfolder}/" if subfolder else ""
        with _hub(model, commit) as api:
            listed = api.model_info(model, revision=commit, files_metadata=True).siblings or []
        files = {
            f.rfilename.removeprefix(self._prefix): f for f in listed if f.rfilename.startswith(self._prefix)
        }
        if subfolder and not files:
            raise ActionError(f"{model} has no folder {subfolder} on the hub.")
        self.names = set(files)
        self._digests = {name: file.lfs.sha256 for name, file in files.items() if file.lfs}

    @classmethod
    def of(cls, context: Context, model: str, subfolder: str | None = None) -> "Snapshot":
        return cls(model, (context.input("commit") / "commit").read_text(), context.scratch, subfolder)

    def entry_file(self) -> str:
        try:
            return layout.entry_file(self.names, lambda name: self.fetch(name).read_bytes())
        except ActionError as error:
            advice = "Download the file that you want, and name it as `path`."
            raise ActionError(f"in {self._model} on the hub, {error}\n{advice}") from None

    def weight_files(self) -> set[str]:
        """One format of the weights, of all that a repository holds."""
        entry = self.entry_file()
        wanted = {entry}
        if entry.endswith(layout.INDEX):
            wanted |= set(layout.weight_map(entry, self.fetch(entry).read_bytes()).values())
        elif entry == layout.DISTRIBUTED:
            wanted |= {name for name in self.names if name.endswith(".distcp") and "/" not in name}
        if missing := sorted(wanted - self.names):
            shown = ", ".join(missing[:10])
            raise ActionError(f"missing shard: {entry} lists {shown}, which {self._model} lacks.")
        return wanted

    def shapes(self) -> dict[str, list[int]] | None:
        """Every tensor's shape, where the format tells it without a download of the weights."""
        if self._prefix or not self.entry_file().startswith("model.safetensors"):
            return None
        with _hub(self._model, self._commit) as api:
            files = api.get_safetensors_metadata(self._model, revision=self._commit).files_metadata.values()
        return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}

    def fetch(self, name: str) -> Path:
        with _hub(self._model, self._commit) as api:
            place = {"revision": self._commit, "local_dir": self._folder}
            path = Path(api.hf_hub_download(self._model, self._prefix + name, **place))
        # The client checks only the length, and copies from its own cache without any check.
        if name in self._digests and sha256_of(path) != self._digests[name]:
            raise ActionError(
                f"{name} of {self._model} does not match the digest that the hub gives for it. Build "
                "again; if that fails too, delete the model from the hub client's cache."
            )
        return path

    def deliver(self, name: str, destination: Path) -> None:
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.fetch(name).rename(destination)


@contextlib.contextmanager
def _hub(model: str, revision: str) -> Iterator[Any]:
    """The hub's client, with its failures in the user's terms."""
    try:
        from huggingface_hub import HfApi, errors, utils
    except ImportError:
        raise MachineError("`hub` needs the hub's client. Run: pip install huggingface-hub") from None
    utils.disable_progress_bars()
    try:
        yield HfApi()
    except errors.GatedRepoError:
        raise ActionError(f"{model} is gated. Accept its terms on the hub, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise ActionError(f"{model} has no revision '{revision}' on the hub.") from None
    except errors.RepositoryNotFoundError:
        raise ActionError(
            f"the hub has no model {model}. Check the id; a private model needs HF_TOKEN."
        ) from None
    except errors.RemoteEntryNotFoundError as error:
        raise ActionError(f"{model} lacks the file {error.response.url.path.rpartition('/')[2]}.") from None
    except errors.HfHubHTTPError as error:
        raise ActionError(f"the hub answered HTTP {error.response.status_code} for {model}.") from None
    except Exception as error:
        # The client's transport errors belong to whichever HTTP library its release uses.
        raise MachineError(
            f"could not fetch {model} from the hub ({type(error).__name__}: {error}). "
            "Its first build needs the network; later ones do not."
        ) from None
