"""A Slurm of one node on loopback, with all its files in one folder. It needs root."""

import contextlib
import os
import socket
import subprocess

from tests.support.program import MPI_ENVIRONMENT, ROOT, wait_for

PACKAGES = ["slurmctld", "slurmd", "slurm-client", "munge"]
CPUS = GPUS = 8

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=1024 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class Slurm(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = {
            **os.environ,
            **MPI_ENVIRONMENT,
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    def start(self):
        install = '. launch/setup.sh && install_packages "$@"'
        subprocess.run(["bash", "-c", install, "bash", *PACKAGES], cwd=ROOT, check=True)
        folder, host = self.folder, socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(
                host=host, ports=free_ports(2), folder=folder, cpus=CPUS, gpus=GPUS
            )
        )
        # Slurm counts only GPUs that have a file.
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        (folder / "spool").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        folder.chmod(0o755)
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        self._run_daemon("munged", "-F", *(f"--{k}={folder}/munge.{v}" for k, v in files.items()))
        wait_for((folder / "munge.socket").exists, "munged")
        self._run_daemon("slurmctld", "-D")
        self._run_daemon("slurmd", "-D")
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%t").stdout.strip() == "idle", "the node")

    def _run_daemon(self, name, *options):
        with (self.folder / f"{name}.log").open("w") as log:
            words = [f"/usr/sbin/{name}", *options]
            daemon = subprocess.Popen(words, env=self.environment, stdout=log, stderr=log)
        self.enter_context(daemon)
        self.callback(daemon.terminate)

    def run(self, *words):
        return subprocess.run(
            list(map(str, words)),
            env=self.environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
