"""Reads the list of modules that `sentence-transformers` saves, as arguments for `sentence_encoder`."""

from dataclasses import dataclass, field
from typing import Any

from modelbuild.api import UsageError
from modelbuild_rules.cli.init.sources import Files
from modelbuild_rules.shared.checkpoints import hub
from modelbuild_rules.shared.checkpoints.layout import CONFIG

MODULES = "modules.json"
CONSTRUCTOR = "modelbuild_rules.pretrained:sentence_encoder"

#: In the order in which their results are joined.
_OLD_POOLING = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE = ("in_features", "out_features", "bias", "use_residual")


@dataclass
class Pipeline:
    #: The folder of the `transformers` model.
    folder: str = ""
    #: For the constructor. Empty where the modules cannot be built in.
    args: dict[str, Any] = field(default_factory=dict)
    #: The folder of each stage that has tensors, by its name.
    parts: dict[str, str] = field(default_factory=dict)
    most_tokens: int | None = None
    notes: list[str] = field(default_factory=list)


class _Unbuildable(Exception):
    """Its text names the module."""


def read_pipeline(files: Files) -> Pipeline:
    if not (listed := files.json(MODULES)):
        return Pipeline()
    try:
        modules = [(_kind(each["type"]), each["path"] and hub.valid_path(each["path"])) for each in listed]
        folder = modules[0][1] if modules[0][0] == "Transformer" else ""
        return _pipeline(files, folder, modules)
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise UsageError(f"{MODULES} or a module that it lists is damaged: {error!r}") from None
    except _Unbuildable as module:
        kinds = ", ".join(kind for kind, _ in modules)
        note = (
            f"{MODULES} lists {kinds}, and {module} cannot be built in. The outputs are the transformer's "
            "alone, and are not what sentence-transformers gives."
        )
        return Pipeline(folder, notes=[note] * (len(modules) > 1))


def _kind(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _pipeline(files: Files, folder: str, modules: list[tuple[str, str]]) -> Pipeline:
    for (kind, _), wanted in zip([*modules, ("its end", "")], ("Transformer", "Pooling"), strict=False):
        if kind != wanted:
            raise _Unbuildable(kind)
    pooling, whole = files.table(modules[1][1], CONFIG), files.table("config_sentence_transformers.json")
    encoder = files.table(folder, "sentence_bert_config.json")
    if (task := encoder.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise _Unbuildable(f"a Transformer for {task}")
    modes = pooling.get("pooling_mode") or [mode for key, mode in _OLD_POOLING.items() if pooling.get(key)]
    stages, parts = [], {}
    for number, (kind, path) in enumerate(modules[2:], 2):
        if stage := _stage(kind, files.table(path, CONFIG)):
            if kind != "Normalize":
                stage["name"] = f"{number}_{kind}"
                parts[stage["name"]] = path
            stages.append(stage)
    if size := whole.get("truncate_dim"):
        stages.append({"type": "Truncate", "dimension": size})
    args = {"pooling": [modes] if isinstance(modes, str) else modes or ["mean"]}
    longest = encoder.get("max_seq_length") or files.table(folder, "tokenizer_config.json").get(
        "model_max_length"
    )
    notes = ["The output `sentence_embedding` is what encode() gives."]
    if encoder.get("do_lower_case"):
        notes.append("encode() lowers the case of its text first. Do so before you tokenize.")
    if prompts := {name: text for name, text in (whole.get("prompts") or {}).items() if text}:
        default = whole.get("default_prompt_name")
        usual = f" encode() uses {default!r} by default." * (default in prompts)
        notes.append(f"The model has prompts, which you put before the text yourself: {prompts}.{usual}")
    if pooling.get("include_prompt") is False:
        notes.append("encode() leaves a prompt's tokens out of the pooling, and the library does not.")
    return Pipeline(
        folder, args | ({"stages": stages} if stages else {}), parts, longest and int(longest), notes
    )


def _stage(kind: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise _Unbuildable(f"a {kind} on {settings[key]}")
    match kind:
        case "Dropout":
            return None
        case "Normalize":
            return {"type": kind}
        case "LayerNorm":
            return {"type": kind, "dimension": settings["dimension"]}
        case "Dense":
            activation = settings.get("activation_function", "torch.nn.Tanh")
            if not activation.startswith("torch.nn."):
                raise _Unbuildable(f"a Dense with {activation}")
            sizes = {key: settings[key] for key in _DENSE if key in settings}
            return {"type": kind, **sizes, "activation": activation.rpartition(".")[2]}
    raise _Unbuildable(kind)
