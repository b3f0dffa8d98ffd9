"""Reads build files on demand, and finds the declaration behind a label."""

import contextlib
import posixpath
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from modelbuild.analysis.registry import Registry
from modelbuild.analysis.validation import validated
from modelbuild.core.attributes import Place
from modelbuild.core.errors import UsageError, suggest
from modelbuild.core.labels import Label, check_name, output_folder
from modelbuild.core.rule import Rule, Section
from modelbuild.inputs.tomlfile import Keys, TomlFile
from modelbuild.inputs.workspace import BUILD_FILE

MAX_TARGETS = 100_000

Sections = dict[str, dict[str, Section]]


@dataclass(frozen=True)
class Declaration:
    """One target as its build file states it."""

    label: str
    file: TomlFile
    keys: Keys
    place: Place
    #: As typed, without `rule`.
    table: dict[str, Any]
    rule: Rule

    def error(self, path: Keys, message: str) -> UsageError:
        return self.file.error([*self.keys, *path], f"{self.label}: {message}")


class Packages:
    def __init__(self, root: str, registry: Registry, observe: Callable[[str], Any]) -> None:
        self._root = root
        self._registry = registry
        self._observe = observe
        self._declarations: dict[str, Declaration] = {}
        #: The variants of each target that fans out, by the value that sets them apart.
        self.groups: dict[str, dict[str, str]] = {}
        #: The build files read so far, by name.
        self.files: dict[str, TomlFile] = {}
        self._sections: dict[str, Sections] = {}
        #: Whether each folder that was looked at belongs to this workspace.
        self._ours: dict[str, bool] = {}
        #: The target that owns each output folder, and one below each folder that leads to some.
        self._owners: dict[str, str] = {}
        self._below: dict[str, str] = {}

    def find(self, label: str) -> Declaration | None:
        # The last folder can only declare targets whose outputs would lie inside this one's.
        self._load_down_to(output_folder(label).removeprefix("out/"))
        return self._declarations.get(label)

    def unknown(self, label: str) -> str:
        """The message for a label that names no target."""
        package = Label.parse(label).package
        for folder, ours in self._ours.items():
            if not ours and f"{package}/".startswith(f"{folder}/"):
                return f"there is no target {label}: {folder} is a workspace of its own. Build it from there."
        with contextlib.suppress(UsageError):  # Another file's mistake must not hide this one.
            self.under("")
        return f"there is no target {label}. {suggest(label, [*self._declarations, *self.groups])}"

    def under(self, package: str) -> list[str]:
        """The targets that `//package/...` stands for."""
        self._load_down_to(package)
        for folder in self._observe(f"packages:{package}"):
            self._load_down_to(folder)
        prefixes = (f"//{package}:", f"//{package}/") if package else ("//",)
        return [label for label in self._declarations if label.startswith(prefixes)]

    def sections(self, folder: str) -> Sections:
        """The root's named tables, overridden by those of the build file in `folder`."""
        own = self._sections[folder]
        return {kind: {**tables, **own[kind]} for kind, tables in self._sections[""].items()}

    def _load_down_to(self, path: str) -> None:
        folder = ""
        for name in ("", *filter(None, path.split("/"))):
            folder = posixpath.join(folder, name)
            if folder not in self._ours:
                self._ours[folder] = self._load(folder)
            if not self._ours[folder]:
                return

    def _load(self, folder: str) -> bool:
        name = posixpath.join(folder, BUILD_FILE)
        # One observation for all of a folder's children, since a package may have thousands of targets.
        parent, child = posixpath.split(folder)
        if not (child in self._observe(f"children:{parent}") if folder else self._observe(f"kind:{name}")):
            return True
        TomlFile.check_size(f"{self._root}/{name}", name)
        self._observe(f"file:{name}")
        file = TomlFile(f"{self._root}/{name}", name)
        if folder and "workspace" in file.document:
            return False
        self.files[name] = file
        self._sections[folder] = {kind: {} for kind in self._registry.sections}
        for kind, tables in file.document.items():
            if kind not in (known := ("workspace", "target", *self._registry.sections)):
                hint = "A target is declared as [target.NAME]." if _has_rule(tables) else suggest(kind, known)
                raise file.error([kind], f"unknown table '{kind}'. {hint}")
            if not isinstance(tables, dict):
                raise file.error([kind], f"'{kind}' must hold tables, each written [{kind}.NAME]")
            if model := self._registry.sections.get(kind):
                for key, table in tables.items():
                    section = validated(
                        model, table, Place(folder, folder), file, [kind, key], f"[{kind}.{key}]"
                    )
                    self._sections[folder][kind][key] = section
        found = list(_target_tables(file, file.document.get("target", {}), ("target",)))
        if len(found) + len(self._declarations) > MAX_TARGETS:
            raise UsageError(f"{name}: more targets than the limit of {MAX_TARGETS:,}")
        for keys, table in found:
            self._declare(file, folder, keys, table)
        return True

    def _declare(self, file: TomlFile, folder: str, keys: tuple[str, ...], table: dict[str, Any]) -> None:
        package = unicodedata.normalize("NFC", posixpath.join(folder, *keys[1:-1]))
        try:
            for key in keys[1:]:
                check_name(key, "the target")
            label = Label.parse(f"//{package}:{keys[-1]}")
        except ValueError as error:
            raise file.error(keys, str(error)) from None
        table = dict(table)
        name = table.pop("rule")
        if not isinstance(name, str) or name not in self._registry.rules:
            raise file.error(
                [*keys, "rule"], f"{label}: unknown rule {name!r}. {suggest(str(name), self._registry.rules)}"
            )
        model, place = self._registry.rules[name], Place(folder, package)
        self._claim(str(label), file, keys)

        variants = {str(label): table}
        if (attribute := model.fan_out) and isinstance(values := table.get(attribute), list):
            try:
                group = {value: str(Label.parse(f"//{posixpath.join(*label)}:{value}")) for value in values}
            except (ValueError, TypeError) as error:
                raise file.error([*keys, attribute], f"{label}: {error}") from None
            if not values or len(group) != len(values):
                raise file.error(
                    [*keys, attribute], f"{label}: '{attribute}' must list one or more, each once"
                )
            self.groups[str(label)] = group
            variants = {variant: {**table, attribute: value} for value, variant in group.items()}
        for variant, attributes in variants.items():
            rule = validated(model, attributes, place, file, keys, variant)
            self._declarations[variant] = Declaration(variant, file, keys, place, attributes, rule)

    def _claim(self, label: str, file: TomlFile, keys: Keys) -> None:
        """Refuses a target whose output folder is another's, holds another's or lies in another's."""
        folder = output_folder(label)
        parents = [folder[:end] for end, character in enumerate(folder) if character == "/"]
        rivals = [self._below.get(folder), *(self._owners.get(path) for path in (folder, *parents))]
        if rival := next(filter(None, rivals), None):
            other = self._declarations[next(iter(self.groups.get(rival, {"": rival}).values()))]
            where = other.file.where(other.keys)
            if rival == label:
                raise file.error(keys, f"{label} is declared twice; the other is at {where}")
            raise file.error(
                keys,
                f"the output folders of {label} and {rival} ({where}) would be nested; rename one",
            )
        self._owners[folder] = label
        self._below.update(dict.fromkeys(parents, label))


def _has_rule(value: Any) -> bool:
    return isinstance(value, dict) and ("rule" in value or any(map(_has_rule, value.values())))


def _target_tables(
    file: TomlFile, table: dict[str, Any], keys: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    for name, value in table.items():
        here = (*keys, name)
        if isinstance(value, list) and value and isinstance(value[0], dict) and "rule" in value[0]:
            raise file.error(here, f"write [{'.'.join(here)}] with single brackets")
        if not isinstance(value, dict):
            if len(keys) == 1:
                raise file.error(here, "a target needs a name: [target.NAME]")
            typo = next((key for key in table if key.lower() in ("rule", "rules", "type", "kind")), None)
            hint = f"Did you mean 'rule' for '{typo}'?" if typo else 'Add rule = "…".'
            raise file.error(keys, f"[{'.'.join(keys)}] has attributes but no 'rule'. {hint}")
        if "rule" in value and not isinstance(value["rule"], dict):
            yield here, value
        else:
            yield from _target_tables(file, value, here)
