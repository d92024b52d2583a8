"""Turns tokens into text as they arrive, and ends it at a stop string."""

from collections.abc import Collection, Sequence
from itertools import islice

from transformers import PreTrainedTokenizerBase

from monokernel.stops import StopScanner

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
CONTEXT_TOKENS = 6  # enough for a whole character of four byte tokens
MOST_PENDING = 32
TOKEN_MARK = "\ud800"  # no decoded text has it


class Detokenizer:
    """A token's text depends on what precedes it, so each is decoded after a few others, the prompt's at first."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        special: frozenset[int],
        prompt: Sequence[int],
        from_text: bool = False,
        marked: Collection[int] = (),
    ) -> None:
        """A prompt that is not `from_text` may end inside a character. A `marked` token's text follows a TOKEN_MARK."""
        self._tokenizer, self._special, self._marked = tokenizer, special, marked
        ordinary = (token for token in reversed(prompt) if token not in special)
        self._context = list(islice(ordinary, CONTEXT_TOKENS))[::-1]
        # Byte fallback spoils a whole run of bytes if the run starts inside a character.
        while self._context and self._decode(self._context).startswith(INCOMPLETE):
            del self._context[0]
        self._known = self._decode(self._context).rstrip("" if from_text else INCOMPLETE)
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._special:
            return ""
        if token in self._marked:
            return self.flush() + TOKEN_MARK + self._decode([token])
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        if text.endswith(INCOMPLETE) and len(self._pending) < MOST_PENDING:
            return ""
        return self._settle(text)

    def flush(self) -> str:
        return self._settle(self._decode(self._context + self._pending)) if self._pending else ""

    def special_text(self, token: int) -> str | None:
        return self._decode([token]) if token in self._special else None

    def _settle(self, text: str) -> str:
        alone = self._decode(self._pending)
        # Bytes that are not UTF-8 can spoil the context's text too, which has already been given out.
        new = text[len(self._known) :] if text.startswith(self._known) else alone
        self._context, self._known, self._pending = self._pending, alone, []
        return new

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


class ReplyText:
    """Ends at a stop string. Special tokens have no text, but a stop can name one."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], body_tag: str = "") -> None:
        """Any marked token but `body_tag` starts a header, in which a stop can only be a whole tag."""
        self._detokenizer, self._stops = detokenizer, tuple(stops)
        self._body_tag, self._in_header = body_tag, False
        self._scanner = StopScanner(stops)
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add_all(self, tokens: Sequence[int]) -> tuple[str, int]:
        """Returns the new text, and how many of the tokens came up to a stop."""
        pieces = []
        for token in tokens:
            pieces.append(self._add(token))
            if self.stopped:
                break
        return "".join(pieces), len(pieces)

    def _add(self, token: int) -> str:
        if not self._stops:
            return self._detokenizer.add(token)
        special = self._detokenizer.special_text(token)
        new, mark, tag = (special or self._detokenizer.add(token)).partition(TOKEN_MARK)
        text = new if self._in_header and not special else self._scan(new, shown=not special)
        if not mark or self.stopped:
            return text
        text, self._in_header = text + self._scanner.release(), tag != self._body_tag
        if tag in self._stops:
            self.stop_string = tag
        return text if self.stopped else text + mark + tag

    def flush(self) -> str:
        if self.stopped:
            return ""
        text = self._scan(self._detokenizer.flush(), shown=True)
        return text if self.stopped else text + self._scanner.release()

    def _scan(self, text: str, shown: bool) -> str:
        text = self._scanner.add(text, shown)
        self.stop_string = self._scanner.found
        return text


def special_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
    return frozenset(added | set(tokenizer.all_special_ids))
