"""A command that is watched as it runs: its lines, its processes and their sockets."""

import contextlib
import ipaddress
import os
import subprocess
import threading
import time

import psutil

from tests.support import COMMAND, environment

SECONDS_AT_MOST = 900


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Watched:
    """Use it in a `with` block, which ends whatever it has started."""

    def __init__(self, *words, program=COMMAND, cwd=None, **env):
        self.process = subprocess.Popen(
            [*program, *map(str, words)], cwd=cwd, env=environment(**env), text=True, encoding="utf-8",
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        self.text, self.seen, self.addresses = "", {psutil.Process(self.process.pid)}, set()
        self._timer = threading.Timer(SECONDS_AT_MOST, self._kill_all)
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
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                if os.getsid(process.pid) == self.process.pid or process.parent() in self.seen:
                    self.seen.add(process)
        return [process for process in self.seen if _lives(process)]

    def named(self, word):
        """The live processes with `word` in their command line."""
        found = []
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (word in " ".join(process.cmdline()))
        return found

    def note_sockets(self):
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in process.net_connections("inet"):
                    self.addresses |= {(each.status, end.ip) for end in (each.laddr, each.raddr) if end}

    def until(self, words):
        """The next line that has `words`."""
        for line in self.process.stdout:
            self.text += line
            if words in line:
                self.alive()
                return line
        raise AssertionError(f"{words!r} never came:\n{self.text}")

    def finish(self):
        for line in self.process.stdout:
            self.text += line
            self.alive()
        return self.process.wait()

    def left_after(self, seconds):
        deadline = time.monotonic() + seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.2)
        return self.alive()
