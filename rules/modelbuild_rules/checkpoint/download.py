"""The step that fetches a checkpoint from the Hugging Face hub."""

from modelbuild.api import Context
from modelbuild_rules.checkpoint.steps import DownloadArguments
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG, ADAPTER_FILES
from modelbuild_rules.shared.checkpoints.hub import Snapshot
from modelbuild_rules.shared.checkpoints.layout import COMPANIONS, CONFIG


def download(context: Context) -> None:
    args = DownloadArguments.of(context)
    snapshot = Snapshot.of(context, args.hub, args.subfolder)
    weights = snapshot.weight_files()
    settings = {CONFIG} if weights.isdisjoint(ADAPTER_FILES) else {CONFIG, ADAPTER_CONFIG}
    for name in sorted(weights | ((settings | COMPANIONS) & snapshot.names)):
        snapshot.deliver(name, context.out / name)
