"""Runs a command on a made-up machine: a mount namespace with its own /dev, PCI bus and cgroups.

It is in a user namespace, so it needs no root and changes nothing outside it.
"""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from tests.support.program import MPI_ENVIRONMENT

# The files of /proc/self stay replaced for the command, because exec keeps the process id.
ENTER = """
set -e
for name in null urandom; do touch dev/$name; mount -n --bind /dev/$name dev/$name; done
mount -n --rbind /sys/devices sys/devices
mount -n --rbind sys /sys
mount -n --rbind dev /dev
for name in cgroup mounts mountinfo; do mount -n --bind proc/self/$name /proc/$$/$name; done
exec "$@"
"""
HOST = {"proc/self/mounts": "udev /dev devtmpfs rw 0 0"}
CONTAINER = {"proc/self/mounts": "tmpfs /dev tmpfs rw 0 0"}


def run_on(files, words, **environment):
    """`files` is {path: text} under dev/, sys/ and proc/self/. Returns the CompletedProcess."""
    inherited = {**os.environ, **MPI_ENVIRONMENT}
    plain = {k: v for k, v in inherited.items() if not k.startswith(("CUDA_", "SLURM_", "OMP_"))}
    with tempfile.TemporaryDirectory() as root:
        for name in "dev/shm", "sys/devices":
            Path(root, name).mkdir(parents=True)
        for name, text in {
            "proc/self/cgroup": "",
            "proc/self/mountinfo": "",
            **HOST,
            **files,
        }.items():
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_text(f"{text}\n")
        return subprocess.run(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", ENTER, "sh", *map(str, words)],
            cwd=root,
            env={**plain, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )


def skip_without_namespaces():
    if (done := run_on({}, ["true"])).returncode != 0:
        raise unittest.SkipTest(f"mount namespaces are not allowed here: {done.stderr}")
