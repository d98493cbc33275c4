"""The real `vllm serve`, on the loopback address."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import Server

EXATTN = ("--attention-backend", "EXATTN")
# vLLM would else report its use, and look for the machine's outer address.
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Vllm(Server):
    program, ready = "vllm", "/health"

    def complete(self, prompts, tokens, **more):
        """One greedy request, with a choice for each prompt."""
        greedy = {"temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        return self.post("/v1/completions", prompt=prompts, max_tokens=tokens, **greedy, **more)

    def complete_at_once(self, prompts, tokens, **more):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, tokens, **more), prompts))


@contextlib.contextmanager
def serve(model, *arguments, observe=True, **variables):
    command = [model, "--enforce-eager", "--kv-cache-memory-bytes", "1G", "--enable-prompt-tokens-details", *arguments]
    command += ["--worker-extension-cls", "vllm_observer.Observer"] if observe else []
    variables |= LOCAL | {"PYTHONPATH": str(Path(__file__).parent)}
    with tempfile.TemporaryDirectory() as folder, Vllm(folder).running(command, variables) as server:
        yield server
