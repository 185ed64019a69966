"""Running a command in network and mount namespaces of its own."""

import os
import subprocess

from tests.support import skip_unless


def run_isolated(words, **options):
    """The command sees only loopback, and may mount what it likes."""
    enter = ["unshare", "--net", "--mount", *["--map-root-user"] * (os.getuid() != 0)]
    enter += ["sh", "-ec", 'PATH=$PATH:/usr/sbin ip link set lo up; exec "$@"', "sh"]
    probe = subprocess.run(["env", *enter, "unshare", "--map-user=1", "true"], capture_output=True)
    skip_unless(probe.returncode == 0, f"cannot make namespaces: {probe.stderr}")
    command = [*enter, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
