"""The real `sglang serve`, on the CPU and the loopback address."""

import contextlib
import importlib.util
import tempfile
from pathlib import Path

from server import Server

SITE = Path(__file__).with_name("sglang_site")
# SGLang would else look for the machine's outer address.
VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ARGUMENTS = "--device cpu --attention-backend exattn --skip-tokenizer-init --skip-server-warmup --max-total-tokens 1024"
MODULES = {"bert", "deepseek_v2", "exaone4", "gemma2", "gpt_oss", "llama"}


class Sglang(Server):
    program, ready = "sglang", "/model_info"

    def generate(self, prompts, tokens):
        """The prompts enter the scheduler together, and end at different steps."""
        greedy = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": tokens + n} for n in range(len(prompts))]
        return self.post("/generate", input_ids=prompts, sampling_params=greedy, return_logprob=True)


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
    command = ["--model-path", model, *ARGUMENTS.split(), *arguments.split()]
    with tempfile.TemporaryDirectory() as folder:
        _install_observer(Path(folder))
        variables |= VARIABLES | quick_start() | {"PYTHONPATH": f"{SITE}:{folder}"}
        with Sglang(folder).running(command, variables) as server:
            yield server
