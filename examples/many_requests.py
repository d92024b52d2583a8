"""Up to eight requests share each step, from any threads: `python examples/many_requests.py [MODEL]`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import monokernel

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
COUNTRIES = ["Peru", "Japan", "Kenya", "Norway", "Canada", "Egypt", "Nepal", "Chile"]

with monokernel.load(NAME) as model, ThreadPoolExecutor(len(COUNTRIES)) as pool:
    replies = [pool.submit(model.generate, f"The capital of {name} is", max_tokens=4) for name in COUNTRIES]
    for name, reply in zip(COUNTRIES, replies, strict=True):
        print(f"{name}: {reply.result().text!r}")
