"""Hosts made of network namespaces, joined by a bridge in a further namespace.

All are in a user namespace, so they need no root, cannot touch the machine's network, and vanish
with their last process.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import unittest
from pathlib import Path

from tests.cluster.jobs import is_alive

TOOLS = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}

# Stands in for ssh. As there, a signal to the agent does not reach what it has started.
AGENT = """#!/bin/sh
holder=$(cat "$(dirname "$0")/$1")
shift
exec setsid --fork --wait nsenter --target "$holder" --net --uts sh -c "$*"
"""


def address(host):
    return f"192.0.2.{host + 1}"


class Hosts(contextlib.ExitStack):
    """Hosts node0, node1 and so on."""

    def __init__(self, folder, count):
        super().__init__()
        self.folder = folder
        self.agent = folder / "agent"
        self.agent.write_text(AGENT)
        self.agent.chmod(0o755)
        for tool in "ip", "unshare", "nsenter":
            if not shutil.which(tool, path=TOOLS["PATH"]):
                raise unittest.SkipTest(f"hosts made of namespaces need `{tool}`")
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.switch = self._hold(
                ["unshare", "--map-root-user"],
                "ip link add hub up type bridge",
                *(
                    f"ip link add port{host} up master hub type veth peer name end{host}"
                    for host in range(count)
                ),
            )
            self.holders = [self._add(host) for host in range(count)]
            undo.pop_all()

    def _hold(self, unshare, *steps):
        """Starts a process that keeps new namespaces alive until its input closes."""
        script = " && ".join([*steps, "echo ready", "exec cat"])
        holder = subprocess.Popen(
            [*unshare, "--net", "--uts", "sh", "-c", script],
            env=TOOLS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(holder)
        if (line := holder.stdout.readline().strip()) != "ready":
            raise unittest.SkipTest(f"network namespaces are not allowed here: {line}")
        self.callback(self._empty, holder.pid)
        return holder.pid

    def _add(self, host):
        holder = self._hold([*self._enter(self.switch), "unshare"], f"hostname node{host}")
        self._ip(self.switch, f"link set end{host} netns {holder}")
        self._ip(
            holder,
            "link set lo up",
            f"address add {address(host)}/24 dev end{host}",
            f"link set end{host} up",
        )
        (self.folder / address(host)).write_text(str(holder))
        return holder

    @staticmethod
    def _enter(holder):
        return ["nsenter", f"--target={holder}", "--user", "--preserve-credentials", "-n", "-u"]

    def _ip(self, holder, *lines):
        words = [*self._enter(holder), "ip", "-batch", "-"]
        subprocess.run(words, env=TOOLS, input="\n".join(lines) + "\n", text=True, check=True)

    @staticmethod
    def _guests(holder):
        """{process id: name} of the other processes in the holder's network namespace."""
        found, own = {}, os.readlink(f"/proc/{holder}/ns/net")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == own and is_alive(process.name):
                    found[int(process.name)] = (process / "comm").read_text().strip()
        del found[holder]
        return found

    def _empty(self, holder):
        for process in self._guests(holder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def processes(self, host):
        return self._guests(self.holders[host])

    def on(self, host, *words):
        return [*self._enter(self.holders[host]), *map(str, words)]

    def mpirun(self, slots, words):
        """An mpirun command line for node0, which starts slots[i] ranks on host i."""
        hostfile = self.folder / "hostfile"
        hostfile.write_text("".join(f"{address(i)} slots={n}\n" for i, n in enumerate(slots)))
        options = ["--mca", "plm_rsh_agent", self.agent, "--mca", "btl", "self,vader,tcp"]
        files = ["env", f"TMPDIR={self.folder}"]  # a killed mpirun leaves its files behind
        return self.on(0, *files, "mpirun", "--hostfile", hostfile, *options, *words)

    def cut(self, host):
        """Silently drops all packets to and from a host."""
        self._ip(self.switch, f"link set port{host} nomaster")
