"""A conversation as tokens, with the places of its media and of its supervised answers."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from motley.data import template as templates
from motley.data.conversation import AUDIO, IMAGE, PLACEHOLDERS, Conversation, Media, Part, Turn
from motley.data.problems import BadSample
from motley.data.template import Message
from motley.errors import MotleyError, first_line

# Both are made of Unicode's noncharacters, which are set aside for a program's own use.
BREAK = "\ufdd0\ufdd1\ufdd2"  # a token put inside a special token's spelling and dropped again, so it stays text
ANSWER = "\ufdd3\ufdd4\ufdd5"  # stands in for an answer, to see where the template puts it

REFUSED = "refused by the chat template"

Span = tuple[int, int]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # one for each image or clip
    media: list[int]  # places in `ids`
    kinds: list[str]  # of those
    answers: list[Span]  # each with its end mark


class Chat:
    def __init__(self, folder: Path, name: str, template_file: str | None = None, hears: bool = False) -> None:
        self.tokenizer = _load_tokenizer(folder, name)
        kinds = (IMAGE, AUDIO) if hears else (IMAGE,)
        self.placeholders = {k: getattr(self.tokenizer, f"{k}_token", None) or PLACEHOLDERS[k] for k in kinds}
        try:
            own = Path(template_file).read_text(encoding="utf-8-sig") if template_file else None
            stored = own or templates.stored_template(folder, self.tokenizer)
            self.has_template = stored is not None
            self.template = templates.adapt(stored, self.tokenizer, self.placeholders[IMAGE])
            if hears:
                self.template = templates.hearing(self.template, self.placeholders[AUDIO])
        except (OSError, ValueError, TypeError, TemplateError) as error:
            origin = f"data.chat_template: {template_file}" if template_file else f"llm.model: the template of {name}"
            raise MotleyError(f"{origin} is unusable: {first_line(error)}") from None

        marks = templates.end_marks(self.tokenizer)
        self._special = re.compile("|".join(map(re.escape, [*marks, *self.placeholders.values()])))
        self._backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        fresh = [token for token in (*self.placeholders.values(), BREAK) if token not in marks]
        self._backend.add_special_tokens([AddedToken(token, normalized=False) for token in fresh])
        *stand_ins, self._break_id = self._backend.encode("".join(self.placeholders.values()) + BREAK).ids
        self._kinds = dict(zip(stand_ins, kinds, strict=True))
        self._start = templates.start_mark(self.tokenizer)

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
        text, answers = self._plain(conversation.turns[0]) if conversation.plain else self._chat(conversation, prompt)
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if BREAK in text:
            offsets = [offset for token, offset in zip(ids, offsets, strict=True) if token != self._break_id]
            ids = [token for token in ids if token != self._break_id]

        media = [at for at, token in enumerate(ids) if token in self._kinds]
        kinds = [self._kinds[ids[at]] for at in media]
        if sorted(kinds) != sorted(medium.kind for medium in conversation.media()):
            raise BadSample(REFUSED, f"it writes {len(media)} of the sample's {len(conversation.media())} media")
        spans = [
            (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, stop, key=itemgetter(0)))
            for start, stop in answers
        ]
        return Tokens(ids, media, kinds, spans)

    def _plain(self, turn: Turn) -> tuple[str, list[Span]]:
        """The text, and the spans of its supervised characters."""
        text = self._start + self._spelled(turn) + (self.tokenizer.eos_token or "")
        return text, [(0, len(text))] * turn.supervised

    def _chat(self, conversation: Conversation, prompt: bool) -> tuple[str, list[Span]]:
        turns = conversation.turns
        messages = [self._message(turn) for turn in turns]
        try:
            text = self._render(messages, prompt)
        except BadSample:
            if any(turn.role == "user" for turn in turns):
                raise
            at = int(turns[0].role == "system")  # many templates want the user to speak first
            return self._chat(Conversation((*turns[:at], Turn("user", ()), *turns[at:])), prompt)
        answers = [at for at, turn in enumerate(turns) if turn.supervised and not prompt]
        return text, self._find_answers(messages, answers, text)

    def _escaped(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def _spelled(self, turn: Turn) -> str:
        parts = _joined(turn.parts)
        return "".join(self._escaped(p) if isinstance(p, str) else self.placeholders[p.kind] for p in parts)

    def _message(self, turn: Turn) -> Message:
        if turn.role == "assistant":
            return {"role": turn.role, "content": [{"type": "text", "text": self._spelled(turn)}]}
        has_images = any(isinstance(part, Media) and part.kind == IMAGE for part in turn.parts)
        own_newlines = "\n" * (has_images and templates.takes_parts(self.template))
        parts = [
            {"type": "text", "text": self._escaped(p.strip(own_newlines))} if isinstance(p, str) else {"type": p.kind}
            for p in _joined(turn.parts) or [""]
        ]
        return {"role": turn.role, "content": parts}

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return templates.render(self.tokenizer, self.template, messages, prompt)
        except (TemplateError, ValueError, TypeError) as error:
            raise BadSample(REFUSED, first_line(error)) from None

    def _around(self, messages: list[Message], answers: list[int]) -> list[str]:
        """The text before, between and after these answers."""
        masked = [{**message, "content": ANSWER} if at in answers else message for at, message in enumerate(messages)]
        return self._render(masked).split(ANSWER)

    def _find_answers(self, messages: list[Message], answers: list[int], text: str) -> list[Span]:
        """Spans of characters. One rendering finds them all, unless the template rewrites answers."""
        contents = [messages[at]["content"][0]["text"] for at in answers]
        frame = self._around(messages, answers) if answers else [text]
        for written in (contents, [content.strip() for content in contents]):
            if len(frame) == len(answers) + 1 and frame[0] + "".join(map(str.__add__, written, frame[1:])) == text:
                spans, at = [], len(frame[0])
                for content, after in zip(written, frame[1:], strict=True):
                    spans.append((at, self._through_mark(text, at + len(content), len(after))))
                    at += len(content) + len(after)
                return spans
        found = (
            self._find_rewritten(messages, at, content, text) for at, content in zip(answers, contents, strict=True)
        )
        return [span for span in found if span]

    def _find_rewritten(self, messages: list[Message], answer: int, content: str, text: str) -> Span | None:
        """The answer is what changes when something else stands in its place."""
        before, *others = self._around(messages, [answer])
        if not others:
            return None  # the template leaves this turn out
        start = _shared(text, before)
        following = _shared(text[start:][::-1], others[-1][::-1])
        stop = len(text) - following
        if text.endswith(content, 0, stop):
            start = min(start, stop - len(content))  # its own opening, such as <think>, looked like the template's
        return start, self._through_mark(text, stop, following)

    def _through_mark(self, text: str, stop: int, room: int) -> int:
        mark = self._special.search(text, stop, stop + room)
        return mark.end() if mark else stop


def _joined(parts: tuple[Part, ...]) -> list[Part]:
    """Neighbouring texts as one, since a special token's spelling may run across them."""
    runs = groupby(parts, key=lambda part: isinstance(part, str))
    return [part for texts, run in runs for part in (["".join(map(str, run))] if texts else run)]


def _shared(one: str, other: str) -> int:
    """How many characters both begin with."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _load_tokenizer(folder: Path, name: str) -> PreTrainedTokenizerBase:
    files = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
    if not any((folder / file).exists() for file in files):
        raise MotleyError(f"llm.model: {name} has no tokenizer (tokenizer.json)")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain exceptions
        raise MotleyError(f"llm.model: the tokenizer of {name} does not load: {first_line(error)}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise MotleyError(f"llm.model: {name} needs a tokenizer.json, to tell which tokens belong to an answer")
    return tokenizer
