"""The step that picks a `transformers` model's `config.json` out of its checkpoint."""

import json

from modelbuild.api import ActionError, Context

CONFIG = "config.json"


def extract(context: Context) -> None:
    source = context.input("config")
    path = source / CONFIG if source.is_dir() else source
    if not path.is_file():
        raise ActionError(
            f"config holds no {CONFIG}. Name that file, or the folder or checkpoint that has it."
        )
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ActionError(f"config is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ActionError("config is not a JSON object")
    (context.out / CONFIG).write_text(json.dumps(settings, sort_keys=True))
