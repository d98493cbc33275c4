"""The real `sglang serve`, on the CPU and the loopback address."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

SITE = Path(__file__).with_name("sglang_site")
# SGLang would else look for the machine's outer address.
VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ARGUMENTS = "--device cpu --attention-backend exattn --skip-tokenizer-init --skip-server-warmup --max-total-tokens 1024"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 900
MODULES = {"bert", "deepseek_v2", "exaone4", "gemma2", "gpt_oss", "llama"}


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

    def generate(self, prompts, tokens):
        """The prompts enter the scheduler together, and end at different steps."""
        greedy = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens + n} for n in range(len(prompts))]
        return self.post("/generate", input_ids=prompts, sampling_params=greedy, return_logprob=True)

    def observed(self, key):
        return [event for event in map(json.loads, self.events.read_text().splitlines()) if key in event]

    def wait(self, process):
        end = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < end:
            with contextlib.suppress(OSError), OPENER.open(f"{self.url}/model_info", timeout=5):
                return
            time.sleep(0.5)
        raise Stopped(self.log.read_text()[-20000:])


def quick_start():
    """SGLang would else import hundreds of models, and compile its small functions."""
    models = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
    others = {path.stem for path in models.glob("*.py")} - MODULES
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(others), "TORCHDYNAMO_DISABLE": "1"}


def _install_observer(folder):
    record = folder / "sglang_observer-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: sglang_observer\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[sglang.srt.plugins]\nobserver = sglang_observer:register\n")


@contextlib.contextmanager
def serve(model, arguments="", **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model, "--host", "127.0.0.1"]
    command += ["--port", port, *ARGUMENTS.split(), *arguments.split()]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(port, Path(folder))
        _install_observer(Path(folder))
        variables |= VARIABLES | quick_start()
        variables |= {"EXATTN_TEST_EVENTS": str(server.events), "PYTHONPATH": f"{SITE}:{folder}"}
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
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
