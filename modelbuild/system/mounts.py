"""Tells whether a folder is on a network file system."""

import contextlib
import os

_NETWORK = {
    *("afs", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "smb3"),
    *(f"fuse.{name}" for name in ("ceph-fuse", "gcsfuse", "glusterfs", "rclone", "s3fs", "sshfs")),
}


def network_file_system(folder: str) -> str | None:
    """Its type, such as "nfs4". The mount is found by its device, so links do not matter."""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        device = os.stat(folder).st_dev
        wanted = b"%d:%d" % (os.major(device), os.minor(device))
        for fields in map(bytes.split, mounts):
            if fields[2] == wanted:
                kind = os.fsdecode(fields[fields.index(b"-") + 1])
                return kind if kind in _NETWORK else None
    return None
