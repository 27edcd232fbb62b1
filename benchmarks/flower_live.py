"""Run the example app on a real SuperLink and three SuperNodes, one of them lying, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

APP = Path(__file__).parent.parent / "examples/flower_app"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def end(process):
    """Each was started in a group of its own, which also holds the helpers that it starts."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


with tempfile.TemporaryDirectory() as home, ExitStack() as cleanup:
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": home,
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }

    def start(line, *more):
        command = [*line.split(), "--insecure", "--host", "127.0.0.1", *more]
        cleanup.callback(
            end, subprocess.Popen(command, env=environment, cwd=home, start_new_session=True)
        )

    port, result = free_port(), Path(home) / "result.json"
    start(f"flower-superlink --port {port}")
    time.sleep(10)
    for config in ("shard=0", "shard=1", "shard=2 lie=true"):
        start(
            f"flower-supernode --superlink 127.0.0.1:{port} --port {free_port()}",
            "--node-config",
            config,
        )
    settings = f'[superlink.local]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    (Path(home) / "config.toml").write_text(settings)
    run = ["flwr", "run", str(APP), "local", "--stream", "--run-config", f"result='{result}'"]
    subprocess.run(run, env=environment, check=True, timeout=900)
    # `flwr run` exits with 0 even if the run fails, so the app's own result is the evidence.
    found = json.loads(result.read_text())

print(json.dumps(found, indent=1))
sys.exit(found["accuracy"] < 0.85)
