"""Machines for `ray up`: network, PID and mount namespaces with an sshd each, on a bridge that leads nowhere."""

import contextlib
import socket
import subprocess
import sysconfig
import venv
from pathlib import Path

import psutil

from baton.folders import cache_folder
from tests.cluster import wait_until

LAUNCHER_IP = "192.0.2.1"
HOME = "/run/home"
"""The same path on every host, so that kernels compiled on one are found on the next."""

BOOT = f"""
set -e
hostname "$1"
mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /dev/shm
mkdir -p /run/sshd {HOME} /tmp/ray
mount --bind home {HOME} && mount --bind ray /tmp/ray
mount --bind passwd /etc/passwd && mount --bind hosts /etc/hosts
echo && cat  # The cable is plugged in meanwhile.
ip link set lo up && ip address add "$2/24" dev eth0 && ip link set eth0 up
/usr/sbin/sshd -D -f "$PWD/sshd_config" &
wait  # As process 1, this shell reaps orphans.
"""


def sh(command):
    subprocess.run(command, shell=True, check=True)


@contextlib.contextmanager
def bridge():
    sh(f"ip link add lan type bridge && ip address add {LAUNCHER_IP}/24 dev lan && ip link set lan up")
    try:
        yield
    finally:
        sh("ip link delete lan")


class Host(contextlib.AbstractContextManager):
    """Its venv borrows this one's packages, since it can reach no index. Baton itself is not among them."""

    def __init__(self, folder, name, ip, key, hub_url):
        self.name, self.ip, self.folder, self.home = name, ip, folder / name, folder / name / "home"
        self._process = None
        venv.create(environment := self.home / "baton-venv", symlinks=True)
        next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for script in ("pip", "ray"):
            source = Path(sysconfig.get_path("scripts"), script).read_text().partition("\n")[2]
            (environment / "bin" / script).write_text(f"#!{HOME}/baton-venv/bin/python\n{source}")
            (environment / "bin" / script).chmod(0o755)
        (self.folder / "ray").mkdir()
        others = [line for line in Path("/etc/passwd").read_text().splitlines(True) if not line.startswith("root:")]
        for path, text in {
            "passwd": f"root:x:0:0::{HOME}:/bin/bash\n{''.join(others)}",
            "hosts": f"127.0.0.1 localhost\n{ip} {name}\n",
            "sshd_config": f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nUsePAM yes\n",
            "home/.bashrc": "",
            "home/.profile": f"export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 HF_ENDPOINT={hub_url} "
            f"HF_HOME={HOME}/hub XDG_CACHE_HOME={cache_folder().parent}\n",
        }.items():
            (self.folder / path).write_text(text)

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *_):
        self.cut_power()

    def boot(self):
        unshare = ["unshare", "--net", "--pid", "--mount-proc", "--uts", "--kill-child"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(
            [*unshare, "bash", "-c", BOOT, "boot", self.name, self.ip], cwd=self.folder, **pipes
        )
        assert self._process.stdout.readline()
        card = f"eth0 address 02:00:00:00:00:{self.ip.rpartition('.')[2]} netns {self._process.pid}"
        sh(f"ip link add {self.name} type veth peer name {card} && ip link set {self.name} master lan up")
        self._process.stdin.close()
        wait_until(lambda: self.listens(22))

    def cut_power(self):
        """The cable goes first, so that no peer is told."""
        if self._process:
            sh(f"ip link delete {self.name}")
            everyone = self._everyone()
            self._process.kill()
            self._process.wait()
            psutil.wait_procs(everyone, timeout=10)
            self._process = None

    def listens(self, port):
        with contextlib.suppress(OSError), socket.create_connection((self.ip, port), timeout=1):
            return True
        return False

    def commands(self):
        """Those running, but for the host's own."""
        lines = []
        for process in self._everyone()[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                lines += [" ".join(process.cmdline())] * (process.name() != "sshd")
        return lines

    def open_ports(self):
        """Those that other hosts can reach."""
        listing = subprocess.check_output(["nsenter", "--net", "-t", str(self._process.pid), "ss", "-Htln"], text=True)
        return {port for line in listing.splitlines() if self.listens(port := int(line.split()[3].rpartition(":")[2]))}

    def _everyone(self):
        return psutil.Process(self._process.pid).children(recursive=True)
