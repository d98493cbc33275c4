"""The real `vllm serve`, on the loopback address."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXATTN = ("--attention-backend", "EXATTN")
# vLLM would else report its use, and look for the machine's outer address.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 900


class Stopped(RuntimeError):
    """The server ended at start-up. The message is its log."""


class Server:
    def __init__(self, port, folder):
        self.url, self.log, self.events = f"http://127.0.0.1:{port}", folder / "log", folder / "events"

    def post(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with OPENER.open(request, timeout=600) as reply:
            return json.load(reply)

    def complete(self, prompts, tokens, **more):
        """One greedy request, with a choice for each prompt."""
        greedy = {"temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        return self.post("/v1/completions", prompt=prompts, max_tokens=tokens, **greedy, **more)

    def complete_at_once(self, prompts, tokens, **more):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, tokens, **more), prompts))

    def observed(self, key):
        events = map(json.loads, self.events.read_text().splitlines()) if self.events.exists() else ()
        return [event for event in events if key in event]

    def wait(self, process):
        end = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(OSError), OPENER.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise Stopped(self.log.read_text()[-20000:])


@contextlib.contextmanager
def serve(model, *arguments, observe=True, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--enforce-eager", "--kv-cache-memory-bytes", "1G", "--enable-prompt-tokens-details", *arguments]
    command += ["--worker-extension-cls", "vllm_observer.Observer"] if observe else []
    with tempfile.TemporaryDirectory() as folder:
        server = Server(port, Path(folder))
        variables |= LOCAL | {"EXATTN_TEST_EVENTS": str(server.events), "PYTHONPATH": str(Path(__file__).parent)}
        with server.log.open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        try:
            server.wait(process)
            yield server
        except OSError as error:  # a failed request says less than the log
            error.add_note(server.log.read_text()[-10000:])
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers
            process.wait()
