"""A client that shares no files with a bed's site, and reaches it through Debian's sshd."""

import shutil
from contextlib import contextmanager

from helpers import SYSTEM_PATH, TESTS, give_to_user, needs, output_of
from places import Place

PASSWORD = "one-time-4711"
# `site` lies behind a jump host: its port listens only on an address that the laptop cannot reach.
CONFIG = """
Host site
  HostName 10.77.0.10
  Port 2201
  ProxyJump jump
  RequestTTY force
Host jump
  HostName login
Host strict
  HostName login
  Port 2202
Host closed
  HostName login
  Port 2203
Host *
  User alice
"""
SERVERS = {
    22: [],
    2201: ["ListenAddress=10.77.0.10"],
    2202: ["PubkeyAuthentication=no", "PasswordAuthentication=yes", "AllowTcpForwarding=no"],
    2203: ["AllowTcpForwarding=no", "AllowStreamLocalForwarding=no"],
}
CUT = """#!/bin/bash
for process in /proc/[0-9]*; do
  [ -O $process ] && [[ $(<$process/comm) == sshd* ]] && kill -KILL ${process#/proc/}
done 2>/dev/null
exit 0
"""


class Laptop(Place):
    login = "laptop"

    def __init__(self, rack):
        needs("sshd", "ssh", "openssl", root=True)
        self.rack, self.site, self.installed = rack, rack.site, rack.installed
        self.folder = self.home = rack.folder / "laptop"
        self.work = self.home / "project"
        shutil.copytree(TESTS.parent / "examples", self.work / "examples")
        shutil.copytree(TESTS / "support/jobs", self.work / "jobs")
        built = self.home / "xdg/cache/launcher/builds" / rack.artifact.parent.name
        others = shutil.ignore_patterns("*.sif*", "*.oci*", ".*")
        shutil.copytree(rack.artifact.parent, built, ignore=others)
        self.artifact = built / rack.artifact.name
        self.host_key = rack.folder / "state/host-key"
        self._set_up_ssh()

    def _set_up_ssh(self):
        ssh, state = self.home / ".ssh", self.rack.folder / "state"
        ssh.mkdir(mode=0o700)
        for key in (ssh / "id_ed25519", self.host_key):
            output_of("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        shutil.copy(ssh / "id_ed25519.pub", state / "authorized_keys")
        (ssh / "config").write_text(CONFIG)
        (ssh / "known_hosts").write_text(f"* {(state / 'host-key.pub').read_text()}")
        give_to_user(self.home)
        hashed = output_of("openssl", "passwd", "-6", PASSWORD).strip()
        shadow = state / "shadow"
        shadow.write_text(shadow.read_text().replace("alice:*", f"alice:{hashed}"))
        (state / "profile.d/motd.sh").write_text(
            "echo 'Welcome, with no end of line' | tr -d '\\n'"
        )
        (state / "bin/cut-ssh").write_text(CUT)
        (state / "bin/cut-ssh").chmod(0o755)
        for port, options in SERVERS.items():
            self.start_sshd("login", f"Port={port}", *options)

    def start_sshd(self, host, *options):
        keys = self.rack.folder / "state/authorized_keys"
        usual = ["UsePAM=no", "StrictModes=no", "PidFile=none", f"AuthorizedKeysFile={keys}"]
        words = [f"-o{option}" for option in (*options, *usual, "PasswordAuthentication=no")]
        sshd = shutil.which("sshd", path=SYSTEM_PATH)
        self.rack.as_root(host, sshd, "-f", "/dev/null", "-h", self.host_key, *words)

    @property
    def stub(self):
        return self.rack.stub

    def enter(self, host):
        return self.rack.enter(host)

    def up_words(self, name, *words, **options):
        return super().up_words(name, "--ssh", "site", *words, **options)

    def cut(self):
        """Breaks every ssh connection to the login host."""
        self.rack.run("cut-ssh")

    @contextmanager
    def wrapping(self, program, script):
        """At the site, `script` runs in place of `program`, which it can call as $real."""
        shim = self.rack.folder / "state/bin" / program
        shim.write_text(f"#!/bin/bash\nreal=/usr/bin/{program}\n{script}\n")
        shim.chmod(0o755)
        try:
            yield
        finally:
            shim.unlink()

    def browse(self, link):
        """The page as headless Chromium shows it."""
        needs("chromium")
        flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
        flags += " --disable-background-networking --disable-component-update --timeout=6000"
        flags += " --virtual-time-budget=3000 --user-data-dir=/tmp/chromium --dump-dom"
        return self.run("chromium", *flags.split(), link).stdout
