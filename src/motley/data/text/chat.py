"""A conversation as tokens, with the places of its media and of its supervised answers."""

import copy
import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from operator import itemgetter
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS, Conversation, Turn
from motley.data.problems import BadSample, caught
from motley.data.text import template as templates
from motley.data.text.dialect import ASKING
from motley.data.text.history import Span
from motley.data.text.marks import BREAK, Marks
from motley.data.text.renderer import ChatRenderer, Rendered
from motley.data.text.template import TEMPLATE_ERRORS, Template
from motley.errors import MotleyError, first_line

THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates call theirs


@dataclass(frozen=True)
class ChatSettings:
    template_file: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    day: date = field(default_factory=date.today)  # for a template that writes the date
    media: tuple[str, ...] = (IMAGE,)  # the kinds that the model has encoders for
    spellings_are_tokens: bool = False


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # one for each image or clip
    media: list[int]  # places in `ids`
    kinds: list[str]  # of those
    answers: list[Span]  # each with its end mark
    conversation: Conversation  # as in `Rendered`, as the next
    notes: list[str]


@dataclass(frozen=True)
class _Opening:
    """The beginning that most samples share, tokenized once."""

    text: str = ""
    characters: int = 0  # before its last special token, across which no other token reaches
    ids: list[int] = field(default_factory=list)  # of those


class Chat:
    def __init__(self, folder: Path, name: str, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        self.tokenizer = load_tokenizer(folder, name)
        kinds = (IMAGE, AUDIO) if AUDIO in settings.media else (IMAGE,)
        self.placeholders = {k: getattr(self.tokenizer, f"{k}_token", None) or PLACEHOLDERS[k] for k in kinds}
        self.marks = Marks(self.tokenizer, folder, self.placeholders.values(), settings.spellings_are_tokens)
        self._make_backend()

        file = settings.template_file
        self.template_name = f"the template {file}" if file else f"the template of {name}"
        try:
            own = Path(file).read_text(encoding="utf-8-sig") if file else None
            stored = own or templates.stored_template(folder, self.tokenizer)
            self.has_template = stored is not None
            perceived = {kind: self.placeholders[kind] for kind in settings.media}
            adapted = templates.adapted(stored, self.tokenizer, self.marks, perceived)
            variables = Template(adapted, self.tokenizer).variables() if settings.template_args else set()
            self.idle_args = [name for name in settings.template_args if name not in variables]
            arguments = {name: value for name, value in settings.template_args.items() if name in variables}
            self._use(templates.with_defaults(templates.with_date(adapted, settings.day), arguments))
        except (OSError, *TEMPLATE_ERRORS) as error:
            origin = f"data.chat_template: {file}" if file else f"llm.model: the template of {name}"
            raise MotleyError(f"{origin} is unusable: {first_line(error)}") from None
        # The template's switch for thinking, if it has one and the recipe leaves that to the data.
        self.open_switch = None if arguments.keys() & set(THINKING_SWITCHES) else self._thinking_switch()

    def _make_backend(self) -> None:
        self._backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        fresh = [token for token in (*self.placeholders.values(), BREAK) if token not in self.marks.special]
        self._backend.add_special_tokens([AddedToken(token, normalized=False) for token in fresh])
        *stand_ins, self._break_id = self._backend.encode("".join(self.placeholders.values()) + BREAK).ids
        self._kinds = dict(zip(stand_ins, self.placeholders, strict=True))
        self.special_ids = set(map(self._backend.token_to_id, self.marks.special))
        # Some tokenizers put a space after every added token. Theirs never join a prompt's end with an answer anyway.
        self._breaks_cleanly = self.decode(self._backend.encode(f"a{BREAK}b").ids).endswith(f"{BREAK}b")

    def _use(self, template: str) -> None:
        self.template = template
        self.renderer = ChatRenderer(
            Template(template, self.tokenizer), self.marks, self.placeholders, self.template_name
        )
        encoding = self._backend.encode(text := self.renderer.opening(), add_special_tokens=False)
        last = max((at for at, token in enumerate(encoding.ids) if token in self.special_ids), default=0)
        self._opening = _Opening(text, encoding.offsets[last][0], encoding.ids[:last]) if last else _Opening()

    def _thinking_switch(self) -> str | None:
        def prompt(name: str, value: bool) -> str:
            return Template(templates.with_defaults(self.template, {name: value}), self.tokenizer).attempt(
                [ASKING], True
            )

        named = (name for name in THINKING_SWITCHES if name in self.template)
        return next((name for name in named if prompt(name, True) != prompt(name, False)), None)

    def with_thinking(self, thinking: bool) -> "Chat":
        """The same, with its open switch set."""
        assert self.open_switch is not None
        chat = copy.copy(self)
        chat._use(templates.with_defaults(self.template, {self.open_switch: thinking}))
        chat.open_switch = None
        return chat

    def fingerprint(self) -> str:
        marks = sorted(self.marks.stops), self.marks.as_tokens
        described = (self._backend.to_str(), self.template, self.tokenizer.special_tokens_map, marks)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def decode(self, ids: list[int], continued: bool = False) -> str:
        """`continued` keeps the leading space that some tokenizers drop at the start of a text."""
        return self._backend.decode([self._break_id] * continued + ids, skip_special_tokens=False).removeprefix(BREAK)

    def answer(self, ids: list[int]) -> str:
        """Generated tokens as text: without special tokens and outer white space."""
        return self._backend.decode([token for token in ids if token not in self.marks.stop_ids]).strip()

    def stop_ids(self) -> list[int]:
        """The tokens that end a generated answer: its end mark, the end token, and the model's own."""
        tokens = self.encode(Conversation((Turn("user", ("?",)), Turn("assistant", (".",), supervised=True))))
        ends = [tokens.ids[tokens.answers[0][1] - 1], self.tokenizer.eos_token_id, *self.marks.stop_ids]
        return list(dict.fromkeys(end for end in ends if end is not None))

    def encode(self, conversation: Conversation, prompt: bool = False) -> Tokens:
        """With `prompt`, the tokens end where the assistant is to speak."""
        if isinstance(tokens := self.encode_all([conversation], prompt)[0], BadSample):
            raise tokens
        return tokens

    def encode_all(self, conversations: Sequence[Conversation], prompt: bool = False) -> list[Tokens | BadSample]:
        """The template and the tokenizer are much quicker one after the other than by turns."""
        rendered = [caught(self.renderer.render, conversation, prompt) for conversation in conversations]
        return [own if isinstance(own, BadSample) else caught(self._tokens, own) for own in rendered]

    def _tokens(self, rendered: Rendered) -> Tokens:
        text, conversation = rendered.text, rendered.conversation
        is_known = not conversation.plain and text.startswith(self._opening.text)
        known = self._opening if is_known else _Opening()
        boundary = rendered.boundary if self._breaks_cleanly else None
        if boundary is not None:
            text = text[:boundary] + BREAK + text[boundary:]
        encoding = self._backend.encode(text[known.characters :], add_special_tokens=False)
        ids, offsets = self._without_breaks(encoding)

        def token_at(character: int, is_start: bool) -> int:
            is_behind_break = boundary is not None and character + is_start > boundary
            place = character + len(BREAK) * is_behind_break - known.characters
            at = (
                bisect_right(offsets, place, key=itemgetter(1))
                if is_start
                else bisect_left(offsets, place, key=itemgetter(0))
            )
            return len(known.ids) + at

        ids = known.ids + ids
        media = [] if self._kinds.keys().isdisjoint(ids) else [at for at, own in enumerate(ids) if own in self._kinds]
        kinds = [self._kinds[ids[at]] for at in media]
        if sorted(kinds) != sorted(medium.kind for medium in conversation.media()):
            raise self.renderer.writer.refusal(f"writes {len(media)} of the sample's {len(conversation.media())} media")
        spans = [(token_at(start, True), token_at(stop, False)) for start, stop in rendered.answers]
        return Tokens(ids, media, kinds, spans, conversation, rendered.notes)

    def _without_breaks(self, encoding: Encoding) -> tuple[list[int], list[Span]]:
        ids, offsets = encoding.ids, encoding.offsets
        if ids.count(self._break_id) == 1:  # as in nearly every sample
            at = ids.index(self._break_id)
            del ids[at], offsets[at]
            return ids, offsets
        kept = [at for at, token in enumerate(ids) if token != self._break_id]
        return [ids[at] for at in kept], [offsets[at] for at in kept]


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
