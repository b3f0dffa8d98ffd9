"""The zip archives that `torch.save`, TorchScript and `torch.export.save` write."""

import functools
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from typing import Any

from modelbuild_rules.shared.checkpoints import exported_archive
from modelbuild_rules.shared.checkpoints.inert import unpickle
from modelbuild_rules.shared.checkpoints.mapped import MemoryStream, map_file
from modelbuild_rules.shared.checkpoints.objects import Finder
from modelbuild_rules.shared.checkpoints.rebuild import Storage, storage_dtype
from modelbuild_rules.shared.checkpoints.tensor import StoredTensor, Tree, Unreadable, damaged, truncated

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MODULE_CLASS = re.compile(
    r"^class (\S+)\(Module\):\n  __parameters__ = (.*)\n(?:  __buffers__ = (.*))?", re.M
)


class Archive:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        try:
            self._zip = zipfile.ZipFile(MemoryStream(data))
        except (zipfile.BadZipFile, OSError, NotImplementedError) as error:
            if b"PK\5\6" not in bytes(data[-(1 << 16) : -18]):
                raise truncated("its zip archive has no end") from None
            raise damaged(error) from None
        # Every record is inside one folder, which is named after the file as it was first saved.
        self._records = {info.filename.partition("/")[2]: info for info in self._zip.infolist()}
        self._contents: dict[str, memoryview] = {}
        is_exported = exported_archive.is_exported(self._records)
        if "data.pkl" not in self._records and not is_exported:
            names = ", ".join(self._zip.namelist()[:5]) or "nothing"
            raise Unreadable(
                f"is a zip archive that torch.save did not write: it holds {names}. "
                "If a checkpoint is inside, unpack it first."
            )
        if "byteorder" in self._records and self._read("byteorder") != b"little":
            raise Unreadable("was saved on a big-endian machine. Load it with torch here and save it again.")
        self.is_torchscript = "constants.pkl" in self._records
        self.format = (
            "torch.export" if is_exported else "TorchScript" if self.is_torchscript else "torch.save"
        )

    def tensors(self) -> Tree | StoredTensor | None:
        if self.format == "torch.export":
            return exported_archive.tensors(
                {n: info.file_size for n, info in self._records.items()}, self._read
            )
        found = Finder(self._storage, functools.cache(self._declarations)).find(
            unpickle(self._read("data.pkl")).value
        )
        if self.is_torchscript and any(name.startswith("constants/") for name in self._records) and not found:
            raise Unreadable(
                "is frozen TorchScript, whose weights have lost their names. "
                "Save it unfrozen, or name it as the `model` of an `onnx` target."
            )
        return found

    def _storage(self, reference: Any) -> Storage:
        _, storage_class, key, *_ = reference.fields
        name = f"data/{key}"
        if name not in self._records:
            raise damaged(f"its record {name} is missing")
        return Storage(storage_dtype(storage_class), self._records[name].file_size, lambda: self._read(name))

    def _declarations(self, qualified: str) -> set[str] | None:
        """Only the archive's source text tells a parameter or buffer from any other tensor attribute."""
        module, _, name = qualified.rpartition(".")
        path = f"code/{module.replace('.', '/')}.py"
        if path in self._records:
            for declared, parameters, buffers in _MODULE_CLASS.findall(str(self._read(path), "utf-8")):
                if declared == name:
                    return set(re.findall(r'"([^"]*)"', parameters + buffers))
        return None

    def _read(self, name: str) -> memoryview:
        if name not in self._contents:
            info = self._records[name]
            self._contents[name] = self._inflate(info) if info.compress_type else self._locate(info)
        return self._contents[name]

    def _locate(self, info: zipfile.ZipInfo) -> memoryview:
        start = info.header_offset + _LOCAL_HEADER.size
        if not _LOCAL_HEADER.size <= start <= len(self._data):
            raise damaged(f"its record {info.filename} lies outside the file")
        magic, *lengths = _LOCAL_HEADER.unpack_from(self._data, info.header_offset)
        content = self._data[start + sum(lengths) :][: info.file_size]
        if magic != b"PK\3\4" or len(content) != info.file_size:
            raise damaged(f"its record {info.filename} is not where the archive's directory says")
        # torch writes a checksum of 0 when it is asked to compute none.
        if info.CRC and zlib.crc32(content) != info.CRC:
            raise damaged(f"its record {info.filename} does not match its checksum")
        return content

    def _inflate(self, info: zipfile.ZipInfo) -> memoryview:
        if info.compress_type != zipfile.ZIP_DEFLATED or info.flag_bits & 1:
            raise damaged(f"its record {info.filename} is packed in a way that torch cannot read")
        with tempfile.TemporaryFile() as plain:
            try:
                with self._zip.open(info) as compressed:
                    shutil.copyfileobj(compressed, plain)
            except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
                raise damaged(error) from None
            if plain.tell() != info.file_size:
                raise damaged(f"its record {info.filename} is shorter than the archive's directory says")
            plain.flush()
            return map_file(plain)
