"""Running a command while recording its output, its processes and their sockets."""

import contextlib
import ipaddress
import os
import subprocess
import threading
import time

import psutil

from tests.support import COMMAND, environment

TIMEOUT_SECONDS = 900


def is_loopback(ip):
    """Return whether `ip` is a loopback address, in IPv4 or IPv6."""
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class MonitoredCommand:
    """Runs `program` with `args` in `cwd`, with `env` added. The end of a `with` block kills all that it started."""

    def __init__(self, *args, program=COMMAND, cwd=None, **env):
        self.process = subprocess.Popen(
            [*program, *map(str, args)],
            cwd=cwd,
            env=environment(**env),
            text=True,
            encoding="utf-8",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.text = ""
        self.seen = {psutil.Process(self.process.pid)}
        self.addresses = set()
        self._timer = threading.Timer(TIMEOUT_SECONDS, self._kill_all)
        self._timer.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._timer.cancel()
        self._kill_all()
        self.process.communicate()

    def _kill_all(self):
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def alive(self):
        """Record the command's new processes, and return all that are still running."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                if os.getsid(process.pid) == self.process.pid or process.parent() in self.seen:
                    self.seen.add(process)
        return [process for process in self.seen if _is_alive(process)]

    def find_processes(self, word):
        """Return the running processes with `word` in their command line."""
        matches = []
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def record_sockets(self):
        """Add the status and IP address of both ends of each open socket to `addresses`."""
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                for connection in process.net_connections("inet"):
                    self.addresses |= {
                        (connection.status, end.ip) for end in (connection.laddr, connection.raddr) if end
                    }

    def read_until(self, text):
        """Read the output up to the next line that contains `text`, and return that line."""
        for line in self.process.stdout:
            self.text += line
            if text in line:
                self.alive()
                return line
        raise AssertionError(f"{text!r} was never printed:\n{self.text}")

    def finish(self):
        """Read the rest of the output, and return the exit status."""
        for line in self.process.stdout:
            self.text += line
            self.alive()
        return self.process.wait()

    def alive_after(self, seconds):
        """Wait up to `seconds` for all processes to end, and return those that remain."""
        deadline = time.monotonic() + seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.2)
        return self.alive()
