"""Finds stop strings in text that arrives in pieces, and holds back whatever could be the start of one."""

from collections.abc import Sequence


class StopScanner:
    """Hidden text is never given out. A stop may include it, and it does not interrupt one either."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(stops)
        self.found: str | None = None
        self._held, self._released, self._all, self._shown = "", 0, _Tail(), _Tail()

    def add(self, text: str, shown: bool) -> str:
        """Returns the text that is now known to come before any stop."""
        first = self._released + len(self._held)
        if shown:
            self._held += text
            self._shown.extend(text, range(first, first + len(text)))
        self._all.extend(text, range(first, first + len(text)) if shown else [first] * len(text))
        matches = [match for tail in (self._all, self._shown) for match in tail.matches(self._stops)]
        if matches:
            end, self.found = min(matches, key=lambda match: match[0])
        else:
            ends = (tail.trim(self._stops) for tail in (self._all, self._shown))
            end = min((place for place in ends if place is not None), default=self._released + len(self._held))
        text, self._held, self._released = self._held[: end - self._released], self._held[end - self._released :], end
        return text

    def release(self) -> str:
        """Gives up on any stop that has begun."""
        held, self._held, self._all, self._shown = self._held, "", _Tail(), _Tail()
        return held


class _Tail:
    """The end of some text. A character's place is the number of shown characters before it."""

    def __init__(self) -> None:
        self._text, self._places = "", list[int]()

    def extend(self, text: str, places: Sequence[int]) -> None:
        self._text += text
        self._places += places

    def matches(self, stops: Sequence[str]) -> list[tuple[int, str]]:
        return [(self._places[at], stop) for stop in stops if (at := self._text.find(stop)) >= 0]

    def trim(self, stops: Sequence[str]) -> int | None:
        """Keeps the longest end that begins a stop, and returns its place."""
        while self._text and not any(stop.startswith(self._text) for stop in stops):
            self._text = self._text[1:]
        del self._places[: len(self._places) - len(self._text)]
        return self._places[0] if self._places else None
