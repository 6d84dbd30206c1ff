"""A conversation as tokens, with the places of its media and of its supervised answers."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from jinja2 import TemplateError
from tokenizers import AddedToken, Encoding, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from motley.data import template as templates
from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS, Conversation, Turn
from motley.data.problems import BadSample, caught
from motley.data.writer import BREAK, REFUSED, Span, Writer
from motley.errors import MotleyError, first_line


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # one for each image or clip
    media: list[int]  # places in `ids`
    kinds: list[str]  # of those
    answers: list[Span]  # each with its end mark


@dataclass(frozen=True)
class _Opening:
    """The beginning that most samples share, tokenized once."""

    text: str = ""
    characters: int = 0  # before its last special token, across which no other token reaches
    ids: list[int] = field(default_factory=list)  # of those


class _Written(NamedTuple):
    text: str
    answers: list[Span]  # of characters
    known: _Opening


class Chat:
    def __init__(self, folder: Path, name: str, template_file: str | None = None, hears: bool = False) -> None:
        self.tokenizer = load_tokenizer(folder, name)
        kinds = (IMAGE, AUDIO) if hears else (IMAGE,)
        self.placeholders = {k: getattr(self.tokenizer, f"{k}_token", None) or PLACEHOLDERS[k] for k in kinds}
        try:
            own = Path(template_file).read_text(encoding="utf-8-sig") if template_file else None
            stored = own or templates.stored_template(folder, self.tokenizer)
            self.has_template = stored is not None
            self.template = templates.adapt(stored, self.tokenizer, self.placeholders[IMAGE])
            if hears:
                self.template = templates.hearing(self.template, self.placeholders[AUDIO])
            self._writer = Writer(self.tokenizer, self.template, self.placeholders)
        except (OSError, ValueError, TypeError, TemplateError) as error:
            origin = f"data.chat_template: {template_file}" if template_file else f"llm.model: the template of {name}"
            raise MotleyError(f"{origin} is unusable: {first_line(error)}") from None

        marks = templates.end_marks(self.tokenizer)
        self._backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        fresh = [token for token in (*self.placeholders.values(), BREAK) if token not in marks]
        self._backend.add_special_tokens([AddedToken(token, normalized=False) for token in fresh])
        *stand_ins, self._break_id = self._backend.encode("".join(self.placeholders.values()) + BREAK).ids
        self._kinds = dict(zip(stand_ins, kinds, strict=True))
        self._opening = self._tokenized_opening(set(map(self._backend.token_to_id, marks)))

    def _tokenized_opening(self, special: set[int | None]) -> _Opening:
        encoding = self._backend.encode(text := self._writer.opening(), add_special_tokens=False)
        last = max((at for at, token in enumerate(encoding.ids) if token in special), default=0)
        return _Opening(text, encoding.offsets[last][0], encoding.ids[:last]) if last else _Opening()

    def fingerprint(self) -> str:
        described = (self._backend.to_str(), self.template, self.tokenizer.special_tokens_map)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def decode(self, ids: list[int], continued: bool = False) -> str:
        """`continued` keeps the leading space that some tokenizers drop at the start of a text."""
        return self._backend.decode([self._break_id] * continued + ids, skip_special_tokens=False).removeprefix(BREAK)

    def answer(self, ids: list[int]) -> str:
        """Generated tokens as text: without special tokens and outer white space."""
        return self._backend.decode(ids, skip_special_tokens=True).strip()

    def stop_ids(self) -> list[int]:
        """The tokens that end a generated answer."""
        tokens = self.encode(Conversation((Turn("user", ("?",)), Turn("assistant", (".",), supervised=True))))
        mark = tokens.ids[tokens.answers[0][1] - 1]
        return [mark] if self.tokenizer.eos_token_id in (mark, None) else [mark, self.tokenizer.eos_token_id]

    def encode(self, conversation: Conversation, prompt: bool = False) -> Tokens:
        """With `prompt`, the tokens end where the assistant is to speak."""
        if isinstance(tokens := self.encode_all([conversation], prompt)[0], BadSample):
            raise tokens
        return tokens

    def encode_all(self, conversations: Sequence[Conversation], prompt: bool = False) -> list[Tokens | BadSample]:
        """The template and the tokenizer are much quicker one after the other than by turns."""
        written = [caught(self._written, conversation, prompt) for conversation in conversations]
        rests = ["" if isinstance(own, BadSample) else own.text[own.known.characters :] for own in written]
        encodings = [self._backend.encode(rest, add_special_tokens=False) for rest in rests]
        return [
            own if isinstance(own, BadSample) else caught(self._tokens, conversation, own, encoding)
            for conversation, own, encoding in zip(conversations, written, encodings, strict=True)
        ]

    def _written(self, conversation: Conversation, prompt: bool) -> _Written:
        text, answers = self._writer.write(conversation, prompt)
        known = not conversation.plain and text.startswith(self._opening.text)
        return _Written(text, answers, self._opening if known else _Opening())

    def _tokens(self, conversation: Conversation, written: _Written, encoding: Encoding) -> Tokens:
        text, answers, known = written
        ids, offsets = encoding.ids, encoding.offsets
        if BREAK in text:
            offsets = [offset for token, offset in zip(ids, offsets, strict=True) if token != self._break_id]
            ids = [token for token in ids if token != self._break_id]

        ids = known.ids + ids
        media = [] if self._kinds.keys().isdisjoint(ids) else [at for at, own in enumerate(ids) if own in self._kinds]
        kinds = [self._kinds[ids[at]] for at in media]
        if sorted(kinds) != sorted(medium.kind for medium in conversation.media()):
            raise BadSample(REFUSED, f"it writes {len(media)} of the sample's {len(conversation.media())} media")
        spans = [
            (
                len(known.ids) + bisect_right(offsets, start - known.characters, key=itemgetter(1)),
                len(known.ids) + bisect_left(offsets, stop - known.characters, key=itemgetter(0)),
            )
            for start, stop in answers
        ]
        return Tokens(ids, media, kinds, spans)


def load_tokenizer(folder: Path, name: str) -> PreTrainedTokenizerBase:
    files = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
    if not any((folder / file).exists() for file in files):
        raise MotleyError(f"llm.model: {name} has no tokenizer (tokenizer.json)")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise MotleyError(f"llm.model: the tokenizer of {name} does not load: {first_line(error)}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MotleyError(f"llm.model: {name} needs a tokenizer.json, to tell which tokens belong to an answer")
    return tokenizer
