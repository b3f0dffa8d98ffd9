"""Checkpoints from the Hugging Face hub: a revision is resolved once, and files are fetched by commit."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError, Context, MachineError
from modelbuild_rules.checkpoint.digest import sha256
from modelbuild_rules.checkpoint.steps import DownloadArguments, ResolveArguments, ResolveResults
from modelbuild_rules.shared.checkpoints import layout
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_FILES

_COMMIT = re.compile(r"[0-9a-f]{40}")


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
    """A model's repository at one commit. Its files are fetched into `folder`."""

    def __init__(self, model: str, commit: str, folder: Path) -> None:
        self._model, self._commit, self._folder = model, commit, folder
        with _hub(model, commit) as api:
            files = api.model_info(model, revision=commit, files_metadata=True).siblings or []
        self.names = {file.rfilename for file in files}
        self._digests = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}

    def entry_file(self) -> str:
        try:
            return layout.entry_file(self.names, lambda name: self.fetch(name).read_bytes())
        except ActionError as error:
            advice = "Download the file that you want, and name it as `path`."
            raise ActionError(f"in {self._model} on the hub, {error}\n{advice}") from None

    def shapes(self) -> dict[str, list[int]]:
        """Every tensor's shape, where the format tells it without a download of the weights."""
        if not self.entry_file().startswith("model.safetensors"):
            return {}
        with _hub(self._model, self._commit) as api:
            files = api.get_safetensors_metadata(self._model, revision=self._commit).files_metadata.values()
        return {name: tensor.shape for file in files for name, tensor in file.tensors.items()}

    def fetch(self, name: str) -> Path:
        with _hub(self._model, self._commit) as api:
            path = Path(api.hf_hub_download(self._model, name, revision=self._commit, local_dir=self._folder))
        # The client checks only the length, and copies from its own cache without any check.
        if name in self._digests and sha256(path) != self._digests[name]:
            raise ActionError(
                f"{name} of {self._model} does not match the digest that the hub gives for it. Build again; "
                "if that fails too, delete the model from the hub client's cache."
            )
        return path


def download(context: Context) -> None:
    """Fetches one format of the weights and the configuration, of all that a repository holds."""
    model = DownloadArguments.of(context).hub
    snapshot = Snapshot(model, (context.input("commit") / "commit").read_text(), context.scratch)
    entry = snapshot.entry_file()
    wanted = {entry, layout.CONFIG} & snapshot.names
    if entry in ADAPTER_FILES:
        wanted |= {ADAPTER_CONFIG} & snapshot.names
    elif entry.endswith(layout.INDEX):
        wanted |= set(layout.weight_map(entry, snapshot.fetch(entry).read_bytes()).values())
    elif entry == layout.DISTRIBUTED:
        wanted |= {name for name in snapshot.names if name.endswith(".distcp") and "/" not in name}
    if missing := sorted(wanted - snapshot.names):
        raise ActionError(f"missing shard: {entry} lists {', '.join(missing[:10])}, which {model} lacks.")
    for name in sorted(wanted):
        (context.out / name).parent.mkdir(parents=True, exist_ok=True)
        snapshot.fetch(name).rename(context.out / name)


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
