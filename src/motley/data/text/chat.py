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

from motley.data.conversation import PLACEHOLDERS, Conversation, Media, Turn
from motley.data.media.modality import IMAGE
from motley.data.problems import BadSample, caught
from motley.data.text import template as templates
from motley.data.text.dialect import QUESTION_MESSAGE
from motley.data.text.expansion import Expansion, expand_media
from motley.data.text.history import Span
from motley.data.text.marks import BREAK, Marks
from motley.data.text.renderer import ChatRenderer, Rendered
from motley.data.text.template import TEMPLATE_ERRORS, Template
from motley.errors import MotleyError, first_line
from motley.schedule.media_layout import MediaTokens

THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates call theirs


@dataclass(frozen=True)
class ChatSettings:
    template_file: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    day: date = field(default_factory=date.today)  # for a template that writes the date
    media: tuple[str, ...] = (IMAGE,)  # the kinds that have a placeholder; any other is shown as images
    spellings_are_tokens: bool = False
    published: Mapping[str, MediaTokens] = field(default_factory=dict)  # by kind, if the model has ways of its own


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # with a single one for each medium
    media: list[int]  # their positions in `ids`
    kinds: list[str]  # of those media
    answers: list[Span]  # each with its end mark
    rendered: Rendered

    @property
    def conversation(self) -> Conversation:
        return self.rendered.conversation

    @property
    def notes(self) -> list[str]:
        return self.rendered.notes


@dataclass(frozen=True)
class _Prefix:
    """The beginning that most samples share, such as the template's own system prompt. It is tokenized once."""

    text: str = ""
    characters: int = 0  # before its last special token, across which no other token reaches
    ids: list[int] = field(default_factory=list)  # of those characters


_NO_PREFIX = _Prefix()


class Chat:
    """A model's tokenizer together with its chat template."""

    def __init__(self, folder: Path, name: str, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        self.tokenizer = load_tokenizer(folder, name)
        self.published = settings.published
        self.media_tokens = {
            kind: settings.published.get(kind) or self._plain_tokens(kind) for kind in (IMAGE, *settings.media)
        }
        self.placeholders = {kind: tokens.placeholder for kind, tokens in self.media_tokens.items()}
        self._media_marks = [*self.placeholders.values(), *(tokens.repeated for tokens in self.media_tokens.values())]
        self.marks = Marks(self.tokenizer, folder, self._media_marks, settings.spellings_are_tokens)
        self._make_backend()

        file = settings.template_file
        self.template_name = f"the template {file}" if file else f"the template of {name}"
        try:
            self._load_template(folder, settings)
        except (OSError, *TEMPLATE_ERRORS) as error:
            origin = f"data.chat_template: {file}" if file else f"llm.model: the template of {name}"
            raise MotleyError(f"{origin} is unusable: {first_line(error)}") from None
        # The template's switch for thinking, if it has one and the recipe leaves that to the data.
        is_set = any(name in settings.template_args and name not in self.idle_args for name in THINKING_SWITCHES)
        self.open_switch = None if is_set else self._thinking_switch()

    def _plain_tokens(self, kind: str) -> MediaTokens:
        return MediaTokens(getattr(self.tokenizer, f"{kind}_token", None) or PLACEHOLDERS[kind])

    def shown_as(self, kind: str) -> str:
        """The kind whose placeholder stands for such a medium."""
        return kind if kind in self.placeholders else IMAGE

    @property
    def between_images(self) -> str:
        """What the template writes between two images that follow each other."""
        turn = Turn("user", (Media(), Media()))
        return self.renderer.render(Conversation((turn,)), prompt=True).text.split(self.placeholders[IMAGE])[1]

    def _make_backend(self) -> None:
        """A copy of the tokenizer that adds nothing by itself, and has a token for each placeholder and for `BREAK`."""
        self._backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        missing = [token for token in (*self._media_marks, BREAK) if token not in self.marks.special]
        self._backend.add_special_tokens([AddedToken(token, normalized=False) for token in missing])
        *placeholder_ids, self._break_id = self._backend.encode("".join(self.placeholders.values()) + BREAK).ids
        self._kinds_by_id = dict(zip(placeholder_ids, self.placeholders, strict=True))
        by_feature = {tokens.repeated: kind for kind, tokens in self.media_tokens.items()}
        feature_ids = self._backend.encode("".join(by_feature)).ids
        self._kinds_by_feature_id = dict(zip(feature_ids, by_feature.values(), strict=True))
        self.special_ids = set(map(self._backend.token_to_id, self.marks.special))
        # Some tokenizers put a space after every added token. Theirs never join a prompt's end with an answer anyway.
        self._breaks_cleanly = self.decode(self._backend.encode(f"a{BREAK}b").ids).endswith(f"{BREAK}b")

    def _load_template(self, folder: Path, settings: ChatSettings) -> None:
        file = settings.template_file
        text = Path(file).read_text(encoding="utf-8-sig") if file else None
        text = text or templates.stored_template(folder, self.tokenizer)
        self.has_template = text is not None
        media = {kind: self.media_tokens[kind] for kind in settings.media}
        text = templates.adapted(text, self.tokenizer, self.marks, media, is_published=bool(self.published))
        variables = Template(text, self.tokenizer).variables() if settings.template_args else set()
        self.idle_args = [name for name in settings.template_args if name not in variables]
        arguments = {name: value for name, value in settings.template_args.items() if name in variables}
        self._use(templates.with_defaults(templates.with_date(text, settings.day), arguments))

    def _use(self, template: str) -> None:
        self.template = template
        compiled = Template(template, self.tokenizer)
        self.renderer = ChatRenderer(compiled, self.marks, self.media_tokens, self.template_name, bool(self.published))
        self._prefix = self._tokenized_prefix(self.renderer.preamble())

    def _tokenized_prefix(self, text: str) -> _Prefix:
        encoding = self._backend.encode(text, add_special_tokens=False)
        special_positions = [position for position, token in enumerate(encoding.ids) if token in self.special_ids]
        last = max(special_positions, default=0)
        return _Prefix(text, encoding.offsets[last][0], encoding.ids[:last]) if last else _NO_PREFIX

    def _thinking_switch(self) -> str | None:
        def prompt(name: str, value: bool) -> str:
            template = Template(templates.with_defaults(self.template, {name: value}), self.tokenizer)
            return template.attempt([QUESTION_MESSAGE], prompt=True)

        mentioned = (name for name in THINKING_SWITCHES if name in self.template)
        return next((name for name in mentioned if prompt(name, True) != prompt(name, False)), None)

    def with_thinking(self, thinking: bool) -> "Chat":
        """A copy whose template has its `open_switch` set."""
        assert self.open_switch is not None
        chat = copy.copy(self)
        chat._use(templates.with_defaults(self.template, {self.open_switch: thinking}))
        chat.open_switch = None
        return chat

    def fingerprint(self) -> str:
        marks = sorted(self.marks.stops), self.marks.as_tokens
        described = (self._backend.to_str(), self.template, self.tokenizer.special_tokens_map, marks, self.media_tokens)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def decode(self, ids: list[int], continued: bool = False) -> str:
        """`continued` keeps the leading space that some tokenizers drop at the start of a text."""
        if continued:
            ids = [self._break_id, *ids]
        return self._backend.decode(ids, skip_special_tokens=False).removeprefix(BREAK)

    def answer(self, ids: list[int]) -> str:
        """Generated tokens as text: without special tokens and outer white space."""
        return self._backend.decode([token for token in ids if token not in self.marks.stop_ids]).strip()

    def stop_ids(self) -> list[int]:
        """The tokens that end a generated answer: its end mark, the end token, and the model's own."""
        tokens = self.encode(Conversation((Turn("user", ("?",)), Turn("assistant", (".",), supervised=True))))
        [(_, stop)] = tokens.answers
        ends = [tokens.ids[stop - 1], self.tokenizer.eos_token_id, *self.marks.stop_ids]
        return list(dict.fromkeys(end for end in ends if end is not None))

    def encode(self, conversation: Conversation, prompt: bool = False) -> Tokens:
        """With `prompt`, the tokens end where the assistant is to speak."""
        return self._tokenized(self.renderer.render(conversation, prompt))

    def encode_all(self, conversations: Sequence[Conversation], prompt: bool = False) -> list[Tokens | BadSample]:
        """Renders all conversations and then tokenizes all, which is much quicker than doing both by turns."""
        texts = [caught(self.renderer.render, conversation, prompt) for conversation in conversations]
        return [text if isinstance(text, BadSample) else caught(self._tokenized, text) for text in texts]

    def expanded(self, tokens: Tokens, expansions: Sequence[Expansion]) -> Tokens:
        """The tokens with each medium's placeholder expanded, and so with one feature token for each piece."""
        return self._tokens_of(expand_media(tokens.rendered, self.media_tokens, expansions), self._kinds_by_feature_id)

    def _tokenized(self, rendered: Rendered) -> Tokens:
        tokens = self._tokens_of(rendered, self._kinds_by_id)
        media = rendered.conversation.media()
        if sorted(tokens.kinds) != sorted(self.shown_as(medium.kind) for medium in media):
            raise self.renderer.writer.refusal(f"writes {len(tokens.media)} of the sample's {len(media)} media")
        return tokens

    def _tokens_of(self, rendered: Rendered, kinds_by_id: Mapping[int, str]) -> Tokens:
        """`kinds_by_id` has the tokens that stand for media."""
        text = rendered.text
        conversation = rendered.conversation
        has_prefix = not conversation.plain and text.startswith(self._prefix.text)
        prefix = self._prefix if has_prefix else _NO_PREFIX
        boundary = rendered.boundary if self._breaks_cleanly else None
        if boundary is not None:
            text = text[:boundary] + BREAK + text[boundary:]
        encoding = self._backend.encode(text[prefix.characters :], add_special_tokens=False)
        ids, offsets = self._without_breaks(encoding)
        ids = prefix.ids + ids

        answers = []
        for start, stop in rendered.answers:
            if boundary is not None and start >= boundary:
                start += len(BREAK)
            if boundary is not None and stop > boundary:
                stop += len(BREAK)
            first_token = bisect_right(offsets, start - prefix.characters, key=itemgetter(1))
            end_token = bisect_left(offsets, stop - prefix.characters, key=itemgetter(0))
            answers.append((len(prefix.ids) + first_token, len(prefix.ids) + end_token))

        positions = _media_positions(ids, kinds_by_id)
        kinds = [kinds_by_id[ids[position]] for position in positions]
        return Tokens(ids, positions, kinds, answers, rendered)

    def _without_breaks(self, encoding: Encoding) -> tuple[list[int], list[Span]]:
        """The ids, and the characters that each stands for."""
        ids = encoding.ids
        offsets = encoding.offsets
        if ids.count(self._break_id) == 1:  # as in nearly every sample
            position = ids.index(self._break_id)
            del ids[position]
            del offsets[position]
            return ids, offsets
        kept = [position for position, token in enumerate(ids) if token != self._break_id]
        return [ids[position] for position in kept], [offsets[position] for position in kept]


def _media_positions(ids: list[int], kinds_by_id: Mapping[int, str]) -> list[int]:
    if kinds_by_id.keys().isdisjoint(ids):  # much quicker than the loop, for a sample without media
        return []
    return [position for position, token in enumerate(ids) if token in kinds_by_id]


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
