"""An engine's real server, on the loopback address."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 900


class Stopped(RuntimeError):
    """The server ended at start-up. The message is its log."""


class Server:
    program = ready = None  # the engine's command, and a path that answers once it serves

    def __init__(self, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url, self.log, self.events = f"http://127.0.0.1:{self.port}", Path(folder, "log"), Path(folder, "events")

    def post(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with OPENER.open(request, timeout=600) as reply:
            return json.load(reply)

    def observed(self, key):
        events = map(json.loads, self.events.read_text().splitlines()) if self.events.exists() else ()
        return [event for event in events if key in event]

    def _wait(self, process):
        end = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(OSError), OPENER.open(self.url + self.ready, timeout=5):
                return
            time.sleep(0.5)
        raise Stopped(self.log.read_text()[-20000:])

    @contextlib.contextmanager
    def running(self, arguments, variables):
        command = [Path(sys.executable).with_name(self.program), "serve", *arguments]
        command += ["--host", "127.0.0.1", "--port", self.port]
        variables = os.environ | variables | {"EXATTN_TEST_EVENTS": str(self.events)}
        with self.log.open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=variables, stdout=log, stderr=log, start_new_session=True
            )
        try:
            self._wait(process)
            yield self
        except OSError as error:  # a failed request says less than the log
            error.add_note(self.log.read_text()[-10000:])
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers
            process.wait()
