"""An edit repeats most of its input, so most tokens can be guessed: `python examples/edit_code.py [MODEL]`."""

import sys

import monokernel

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
CODE = """def mean(numbers):
    if not numbers:
        raise ValueError("the list of numbers is empty")
    total = 0
    for number in numbers:
        total += number
    return total / len(numbers)
"""

messages = [{"role": "user", "content": f"Rename the function to average. Return the whole code.\n\n{CODE}"}]
with monokernel.load(NAME, prefix_cache=False) as model:
    plain = model.generate(messages, max_tokens=64, temperature=0, speculate=False)
    guessed = model.generate(messages, max_tokens=64, temperature=0, prediction=CODE)

print(guessed.text)
print(f"The same tokens: {guessed.token_ids == plain.token_ids}")
for name, stats in {"Plain": plain.stats, "With guesses": guessed.stats}.items():
    print(f"{name}: {stats.steps} steps, {stats.tokens_per_second:,.0f} tokens/s")
