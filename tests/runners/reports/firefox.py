"""Drives headless Firefox through Marionette, which it serves on a loopback port of its choice."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

FIREFOX = shutil.which("firefox-esr")
# Marionette turns off updates and telemetry itself. These leave no way out for anything else.
_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.trr.mode": 5}
_PATIENCE_SECONDS = 120


@contextlib.contextmanager
def firefox():
    """Yields a function that sends a WebDriver command, and returns its value."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lines = (f"user_pref({json.dumps(own)[1:-1]});" for own in _PREFERENCES.items())
        Path(folder, "user.js").write_text("\n".join(lines))
        command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", folder]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        own = {"env": {**os.environ, "HOME": folder}, "start_new_session": True}
        with subprocess.Popen(command, **quiet, **own) as process:
            try:
                address = "127.0.0.1", _port(Path(folder, "MarionetteActivePort"))
                with socket.create_connection(address, _PATIENCE_SECONDS) as connection:
                    yield _session(connection)
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def _port(file):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (file.exists() and file.read_text()):
        assert time.monotonic() < deadline, "Firefox did not start."
        time.sleep(0.1)
    return int(file.read_text())


def _session(connection):
    stream, numbers = connection.makefile("rb"), itertools.count()

    def receive():
        length = b"".join(itertools.takewhile(bytes.isdigit, iter(lambda: stream.read(1), b"")))
        return json.loads(stream.read(int(length)))

    def call(command, **parameters):
        message = json.dumps([0, next(numbers), command, parameters]).encode()
        connection.sendall(b"%d:%s" % (len(message), message))
        _, _, error, result = receive()
        assert error is None, error
        return (result or {}).get("value")

    receive()
    call("WebDriver:NewSession")
    call("WebDriver:SetTimeouts", implicit=1000 * _PATIENCE_SECONDS // 2)
    return call
