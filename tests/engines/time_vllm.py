"""Tokens per second of `vllm serve` on the CPU, on exattn and on vLLM's own back end.

Both servers stay up and take turns. Run it with the interpreter that `make test-vllm` installs.
"""

import argparse
import random
import statistics
import time

import vllm_models
from vllm_server import EXATTN, serve


def seconds(server, prompts, tokens):
    start = time.perf_counter()
    server.complete(prompts, tokens)
    return time.perf_counter() - start


def turn(server, prompts, tokens):
    """The rates of prefill and of decoding. A second pass finds the prompts cached, and a third also decodes."""
    prefill, cached, whole = (seconds(server, prompts, count) for count in (1, 1, 1 + tokens))
    return sum(map(len, prompts)) / prefill, len(prompts) * tokens / (whole - cached)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=vllm_models.TRAINED)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--requests", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=1025, help="tokens in each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="tokens that each request decodes")
    parser.add_argument("--rounds", type=int, default=5)
    given, draw = parser.parse_args(), random.Random(0)
    settings = (given.model, "--dtype", given.dtype, "--max-model-len", given.prompt + given.tokens + 1)
    with serve(*settings, observe=False) as stock, serve(*settings, *EXATTN, observe=False) as ours:
        assert "Using exattn" in ours.log.read_text() and "Using exattn" not in stock.log.read_text()
        rates = {stock: [], ours: []}
        for server in rates:
            server.complete([[30] * 100] * given.requests, 4)
        for number in range(given.rounds):
            prompts = [[draw.randrange(20, 500) for _ in range(given.prompt)] for _ in range(given.requests)]
            for server in (stock, ours) if number % 2 else (ours, stock):
                rates[server].append(turn(server, prompts, given.tokens))
    for column, phase in enumerate(("prefill", "decoding")):
        theirs, mine = ([row[column] for row in rows] for rows in rates.values())
        ratios = [b / a for a, b in zip(theirs, mine, strict=True)]
        print(
            f"{phase:9} vLLM {statistics.median(theirs):7.1f}  exattn {statistics.median(mine):7.1f} tokens/s"
            f"  {statistics.median(ratios):.2f}x, from {min(ratios):.2f}x to {max(ratios):.2f}x"
        )


if __name__ == "__main__":
    main()
