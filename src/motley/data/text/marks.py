"""A tokenizer's special tokens, and how their spellings are kept as text where users' data has them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

# A token that is dropped again after tokenizing, so that no other token reaches across its place. It is made of
# Unicode's noncharacters, which are set aside for a program's own use.
BREAK = "\ufdd0\ufdd1\ufdd2"
# Data sets write these into answers on purpose, and they mean the token, be it special or not.
ANSWER_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
LONGEST_MARK = 64  # characters


class Marks:
    """A tokenizer's special tokens, as spellings and as patterns that find them in a text."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, folder: Path, placeholders: Iterable[str], as_tokens: bool = False
    ) -> None:
        """With `as_tokens`, a special token's spelling in data is that token."""
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.special = added | set(tokenizer.all_special_tokens)
        self.start: str = tokenizer.bos_token if adds_bos else ""
        self.eos: str = tokenizer.eos_token or ""
        self.stop_ids = _stop_ids(folder, tokenizer)
        self.stops = {self.eos, *tokenizer.convert_ids_to_tokens(self.stop_ids)} - {""}  # these end a generation
        self.as_tokens = as_tokens
        self.any = _pattern(self.special)
        self.ends = _pattern((self.special | self.stops) - {*ANSWER_TAGS, *placeholders})  # these can end an answer
        kept_as_text = set(placeholders) if as_tokens else {*placeholders, *self.special}
        self._text_in_prompts = _pattern(kept_as_text)
        self._text_in_answers = _pattern(kept_as_text - set(ANSWER_TAGS))

    def escaped(self, text: str, in_answer: bool = False) -> str:
        """The text with a `BREAK` inside each spelling that must not become its special token."""
        spellings = self._text_in_answers if in_answer else self._text_in_prompts
        return spellings.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def escaped_within(self, value: Any) -> Any:
        """Escapes all texts in a tool's schema, or in a call's arguments."""
        if isinstance(value, dict):
            return {self.escaped_within(key): self.escaped_within(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped_within(entry) for entry in value]
        if isinstance(value, str):
            return self.escaped(value.encode(errors="replace").decode())
        return value if isinstance(value, int | float | None) else str(value)

    def ends_with_mark(self, text: str) -> bool:
        last_marks = self.ends.finditer(text, max(len(text) - LONGEST_MARK, 0))
        return any(mark.end() == len(text) for mark in last_marks)


def _pattern(spellings: set[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=lambda spelling: (-len(spelling), spelling))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # the latter matches nothing


def _stop_ids(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The added tokens at which the model's own settings end a generation."""
    with suppress(FileNotFoundError, ValueError, AttributeError):  # an export says what is wrong with that file
        settings = json.loads((folder / "generation_config.json").read_text(encoding="utf-8-sig"))
        ends = settings.get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        return [end for end in ends if end in tokenizer.added_tokens_decoder]
    return []
