"""Archives that any reader opens, with the same bytes on every machine."""

import hashlib
import random
import subprocess
import tarfile
import zipfile
import zlib

import pytest

from modelbuild_rules.bundle.formats import write_tar_gz, write_zip

EPOCH = 1_700_000_000


@pytest.fixture
def files(tmp_path):
    """Text, noise and nothing, together longer than the pieces that the compressor is fed."""
    seeded = random.Random(0)
    words = [seeded.randbytes(3).hex() for _ in range(500)]
    text = " ".join(words[int(seeded.random() * 500)] for _ in range(400_000))
    contents = {"top/text": text.encode(), "top/bin/über": seeded.randbytes(300_000), "top/empty": b""}
    for number, data in enumerate(contents.values()):
        (tmp_path / str(number)).write_bytes(data)
    return {name: tmp_path / str(number) for number, name in enumerate(contents)}


@pytest.mark.parametrize(
    "write, digest",
    [
        (write_tar_gz, "021dd39d199ddb7233107530b9925bfe605cff30a15bfe88224ae555c1e9884b"),
        (write_zip, "92400bb7521c71a0ca16efc9d673a8c1e2acc28da5c4ecf97d86ef1a241115a4"),
    ],
)
def test_the_bytes_do_not_depend_on_pythons_zlib(files, tmp_path, monkeypatch, write, digest):
    """A new digest means that no earlier release's bundle can be made again with the same bytes."""
    real = zlib.compressobj
    monkeypatch.setattr(zlib, "compressobj", lambda level, *rest: real(1, *rest))
    write(tmp_path / "archive", files, {"top/bin/über"}, EPOCH)
    assert hashlib.sha256((tmp_path / "archive").read_bytes()).hexdigest() == digest


def test_a_tar_is_one_gzip_stream(files, tmp_path):
    write_tar_gz(archive := tmp_path / "archive.tar.gz", files, {"top/bin/über"}, EPOCH)
    subprocess.run(["gzip", "--test", archive], check=True)
    with tarfile.open(archive, "r|gz") as tar:
        found = {m.name: (m.mode, tar.extractfile(m).read()) for m in tar if m.isfile()}
    assert found == {n: (0o755 if "bin" in n else 0o644, path.read_bytes()) for n, path in files.items()}
    assert archive.stat().st_size < sum(path.stat().st_size for path in files.values()) / 2


@pytest.mark.parametrize("epoch, year", [(0, 1980), (EPOCH, 2023), (10**11 - 1, 2107)])
def test_a_zip_keeps_the_order_and_takes_any_date(files, tmp_path, epoch, year):
    write_zip(tmp_path / "archive.zip", files, {"top/bin/über"}, epoch)
    with zipfile.ZipFile(tmp_path / "archive.zip") as zipped:
        found = [(m.filename, m.external_attr >> 16 & 0o777, zipped.read(m)) for m in zipped.infolist()]
        assert {member.date_time[0] for member in zipped.infolist()} == {year}
    assert found == [(n, 0o755 if "bin" in n else 0o644, path.read_bytes()) for n, path in files.items()]
