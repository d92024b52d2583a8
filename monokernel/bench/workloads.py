"""Prompts for measuring speculation on real text. Nothing was tuned on them.

The code to edit and the text to summarise are read from this Python's standard library.
"""

import inspect
import pkgutil
from pydoc_data.topics import topics

EDITS = {
    "textwrap.indent": "Rename prefix to margin",
    "heapq.merge": "Remove the docstring",
    "gzip.compress": "Add type hints",
    "base64.b16decode": "Rename casefold to ignore_case",
    "copy._deepcopy_tuple": "Add a docstring",
    "statistics.median": "Rename data to values",
    "glob.escape": "Raise ValueError if pathname is empty",
    "shutil.copyfileobj": "Count the bytes that are copied, and return the count",
    "difflib.IS_CHARACTER_JUNK": "Add type hints",
    "urllib.parse.urldefrag": "Rename frag to fragment",
    "secrets.token_urlsafe": "Make nbytes default to 16",
    "random.Random.triangular": "Add a comment that explains the try block",
    "mimetypes.read_mime_types": "Return an empty dict, not None, when the file cannot be opened",
}
NEW_CODE = [
    "a Python function that checks whether brackets in a string are balanced",
    "a Python class for a least-recently-used cache",
    "a JavaScript function that groups an array of objects by a key",
    "a Rust function that returns the nth Fibonacci number",
    "a Go HTTP handler that returns the current time as JSON",
    "a Python function that parses a duration such as 1h30m into seconds",
    "a C++ function for binary search in a vector",
    "a SQL schema for a library with books, members and loans",
    "a React component for a counter with two buttons",
    "a Python script that renames all .jpeg files in a folder to .jpg",
    "unit tests for a Python function that converts Celsius to Fahrenheit",
    "a Python function that finds the shortest path in a graph with breadth-first search",
]
SUMMARIES = [
    "assert", "booleans", "break", "continue", "conversions", "exceptions",
    "for", "id-classes", "nonlocal", "power", "raise", "slicings",
]  # fmt: skip
CHAT = [
    "How do earthquakes happen?",
    "How can I learn a new language faster?",
    "Who were the Vikings?",
    "My laptop has become slow. What can I do?",
    "Explain how the heart works.",
    "Write a short birthday message for my grandmother.",
    "Should I learn the guitar or the piano first?",
    "How does a refrigerator keep food cold?",
    "Suggest a simple breakfast that has a lot of protein.",
    "What is the difference between a stock and a bond?",
    "Help me write an email asking for a day off.",
    "Why do leaves change colour in autumn?",
    "What is the greenhouse effect?",
]
SUMMARISED_CHARACTERS = 1800


def workloads() -> dict[str, list[str]]:
    def source(name: str) -> str:
        return inspect.cleandoc("\n" + inspect.getsource(pkgutil.resolve_name(name)))

    return {
        "code edits": [
            f"{change}. Return the whole code.\n\n```python\n{source(name)}\n```" for name, change in EDITS.items()
        ],
        "new code": [f"Write {what}." for what in NEW_CODE],
        "summaries": [f"Summarise this text.\n\n{topics[name][:SUMMARISED_CHARACTERS]}" for name in SUMMARIES],
        "chat": CHAT,
    }
