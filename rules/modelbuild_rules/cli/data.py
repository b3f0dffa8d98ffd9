"""The `--data` flag of `bench` and `run`."""

from modelbuild.api import Session, UsageError


def dataset_label(text: str, session: Session) -> str:
    if text.endswith(".npz"):
        raise UsageError(f"--data names a dataset target. For a file, use --input {text}.")
    target = session.describe(text)
    if target.rule != "dataset":
        raise UsageError(f"--data: {target.label} is a {target.rule} target. Name a dataset.")
    return str(target.label)
