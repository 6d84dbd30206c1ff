"""A conversation as tokens, with the places of its images and of its supervised answers."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from motley.data import template as templates
from motley.data.conversation import PLACEHOLDER, Conversation, Media, Turn
from motley.data.problems import BadSample
from motley.data.template import Message
from motley.errors import MotleyError, first_line

# Both are made of Unicode's noncharacters, which are set aside for a program's own use.
BREAK = "\ufdd0\ufdd1\ufdd2"  # a token put inside a special token's spelling and dropped again, so it stays text
ANSWER = "\ufdd3\ufdd4\ufdd5"  # stands in for an answer, to see where the template puts it

Span = tuple[int, int]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]  # one for each image
    images: list[int]  # places in `ids`
    answers: list[Span]  # each with its end mark


class Chat:
    def __init__(self, folder: Path, name: str, template_file: str | None = None) -> None:
        self.tokenizer = _load_tokenizer(folder, name)
        self.image = getattr(self.tokenizer, "image_token", None) or PLACEHOLDER
        try:
            own = Path(template_file).read_text(encoding="utf-8-sig") if template_file else None
            stored = own or templates.stored_template(folder, self.tokenizer)
            self.has_template = stored is not None
            self.template = templates.adapt(stored, self.tokenizer, self.image)
        except (OSError, ValueError, TypeError, TemplateError) as error:
            origin = f"data.chat_template: {template_file}" if template_file else f"llm.model: the template of {name}"
            raise MotleyError(f"{origin} is unusable: {first_line(error)}") from None

        marks = templates.end_marks(self.tokenizer)
        self._special = re.compile("|".join(map(re.escape, [*marks, self.image])))
        self._backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None
        fresh = [token for token in (self.image, BREAK) if token not in marks]
        self._backend.add_special_tokens([AddedToken(token, normalized=False) for token in fresh])
        self._image_id, self._break_id = self._backend.encode(self.image + BREAK).ids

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
        messages = [self._message(turn) for turn in conversation.turns]
        text = self._render(messages, prompt)
        answers = [at for at, turn in enumerate(conversation.turns) if turn.supervised and not prompt]
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if BREAK in text:
            offsets = [offset for token, offset in zip(ids, offsets, strict=True) if token != self._break_id]
            ids = [token for token in ids if token != self._break_id]

        images = [at for at, token in enumerate(ids) if token == self._image_id]
        if len(images) != len(conversation.images()):
            raise BadSample("refused by the chat template", f"it writes {len(images)} of the sample's images")
        spans = [
            (bisect_right(offsets, start, key=lambda o: o[1]), bisect_left(offsets, stop, key=lambda o: o[0]))
            for start, stop in self._find_answers(messages, answers, text)
        ]
        return Tokens(ids, images, spans)

    def _message(self, turn: Turn) -> Message:
        parts: list[Message] = []
        for part in turn.parts:
            if isinstance(part, Media):
                parts.append({"type": "image"})
            elif parts and "text" in parts[-1]:
                parts[-1]["text"] += part
            else:
                parts.append({"type": "text", "text": part})
        own_newlines = templates.takes_parts(self.template) and any(isinstance(part, Media) for part in turn.parts)
        for entry in parts:
            if "text" in entry:
                text = entry["text"].strip("\n") if own_newlines else entry["text"]
                entry["text"] = self._special.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)
        return {"role": turn.role, "content": parts or [{"type": "text", "text": ""}]}

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return templates.render(self.tokenizer, self.template, messages, prompt)
        except (TemplateError, ValueError, TypeError) as error:
            raise BadSample("refused by the chat template", first_line(error)) from None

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
