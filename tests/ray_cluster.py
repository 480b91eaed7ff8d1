"""For test_sweep.py, inside its namespaces: starts Ray, and runs the sweep that it is given twice.

The first time, the sweep gets a Ctrl-C once its script has made the file "ready".
"""

import fcntl
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must see loopback only"
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x1))  # SIOCSIFFLAGS, IFF_UP: ip link set lo up
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second: stay on loopback
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # for this cluster alone
os.environ |= {"RAY_worker_niceness": "0"}  # or other tests starve the runs
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ray inherits this, as it does when a shell script starts it with &

with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short, for Ray's socket paths
    start = "start --head --node-ip-address 127.0.0.1 --port 6399 --num-cpus 2 --object-store-memory 100000000"
    quiet = ["--disable-usage-stats", "--include-dashboard=false", "--temp-dir", folder]
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", *start.split(), *quiet], check=True)
    sweep = subprocess.Popen(sys.argv[1:])
    while sweep.poll() is None and not Path("ready").exists():
        time.sleep(0.02)
    sweep.send_signal(signal.SIGINT)
    status = sweep.wait(timeout=120)
    saves = Path("out/defaults/seed-1.log").read_text().count("saved")
    print(f"interrupted with status {status}, after {saves} save", flush=True)
    sys.exit(subprocess.run(sys.argv[1:]).returncode)
