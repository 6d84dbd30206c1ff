"""Whether a column that was left unread may well belong in the sample, and the line of the recipe that settles it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from motley.data.conversation import AUDIO, IMAGE, PLAIN, Conversation
from motley.data.media.locations import kind_by_name, looks_like_media
from motley.data.problems import BadSample
from motley.data.rows.keys import REJECTED, is_harmless
from motley.recipe.columns import COLUMNS
from motley.recipe.files import inline
from motley.recipe.schema import Columns

AMBIGUOUS = "ambiguous row"
CAPTION_CHARACTERS = 300  # a longer plain text is a document, whatever its address ends in
SENTENCE_WORDS = 5


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What a column may hold, by the words in its name.
CONTEXT = _words(
    "context contexts passage passages paragraph paragraphs document documents article background evidence hint "
    "premise story table schema knowledge history system"
)
QUESTION = _words("question questions query prompt instruction instructions problem request input inputs hypothesis")
CHOICES = _words("choice choices option options candidates endings distractor distractors opa opb opc opd")
LETTERS = _words("a b c d e")
CHAT = _words("messages conversation conversations texts chosen tools functions")
MASK = _words("mask masks masked weight weights loss desirable")
PLACES = _words("objects bbox bboxes box boxes regions")
MEDIA = _words("image images img photo picture audio audios wav video videos")
# Words that make a name one about such a column, as in `question_type`.
ABOUT = _words("type types category class score scores level difficulty answer answers quality rating ratings")
ORIGINS = _words("url urls link path paths file filename name id key source origin")
TIMES = re.compile(r"offset|(audio_|segment_|clip_)?(start|begin|end|stop)(_(time|s|sec|secs|seconds|ms|sample))?")
TEMPLATE_SWITCHES = ("chat_template_kwargs", "enable_thinking", "reasoning_effort")


def columns_line(columns: Columns) -> str:
    """As it would stand in a recipe."""
    entries = (
        f"{ours}: {json.dumps(theirs, ensure_ascii=False) if '{' in (theirs or '') else inline(theirs)}"
        for ours, theirs in columns.items()
    )
    return f"data.columns: {{{', '.join(entries)}}}"


@dataclass(frozen=True)
class Doubts:
    """About one row, once it has been read."""

    conversation: Conversation
    unread: dict[str, Any]
    question: str | None  # the column, or the join, that the question came from
    columns: Columns  # as the recipe has them
    displaced: frozenset[str]  # columns in whose place the recipe names another, which this row has
    has_question: bool  # of its own, in a column or a message
    is_reply: bool  # its answer stands in a column that implies a question, as `response` does
    is_alpaca: bool

    def check(self) -> list[str]:
        """Raises if a column may belong in the sample. Returns the unread columns that are worth a mention."""
        doubted = {name: value for name, value in self.unread.items() if name not in self.displaced | REJECTED}
        self._check_media(doubted)
        self._check_times(doubted)
        doubted = {name: value for name, value in doubted.items() if not is_harmless(name) or _is_sentence(value)}
        self._check_masks(doubted)
        self._check_question(doubted)
        self._check_answer(doubted)
        harmless = (name for name in self.unread if name not in doubted and is_harmless(name))
        return sorted(self.unread.keys() - set(harmless))

    def _refusal(self, names: list[str], problem: str, settings: Columns | None = None) -> BadSample:
        read = f"To read it, set `{columns_line(self.columns | settings)}`. " if settings else ""
        leave = f"To leave it out, set `data.ignore: {inline(names)}`"
        return BadSample(AMBIGUOUS, f"{', '.join(f'`{name}`' for name in names)} {problem}. {read}{leave}")

    def _check_media(self, doubted: dict[str, Any]) -> None:
        has_media = bool(self.conversation.media())
        is_document = self.conversation.plain and len(self.conversation.turns[0].text()) > CAPTION_CHARACTERS
        for name, value in doubted.items():
            words = set(re.split(r"[\W\d_]+", name))
            names_origin = name.rpartition("_")[2] in ORIGINS
            if names_origin and (has_media or (is_document and not words & MEDIA)):
                continue
            if looks_like_media(value) or name in MEDIA or (words & MEDIA and _is_address(value)):
                kind = kind_by_name(value) or (AUDIO if words & {"audio", "wav"} else IMAGE)
                if has_media or kind not in (IMAGE, AUDIO):
                    raise self._refusal([name], "seems to hold further media; list all of a row's under one column")
                raise self._refusal([name], "seems to hold media, but is not read", {kind: name})

    def _check_times(self, doubted: dict[str, Any]) -> None:
        names = [name for name in doubted if TIMES.fullmatch(name)]
        if not names or all(medium.kind != AUDIO for medium in self.conversation.media()):
            return
        names += ["duration"] * ("duration" in doubted)
        settings: Columns = {_time_meaning(name): name for name in names}
        in_seconds = not any(name.endswith(("_ms", "_sample")) for name in names)
        problem = "may name a stretch of the clip, or where a clip that is cut already came from"
        raise self._refusal(
            names, problem if in_seconds else f"{problem}, and only seconds are read", settings if in_seconds else None
        )

    def _check_masks(self, doubted: dict[str, Any]) -> None:
        for name, value in doubted.items():
            words = _name_words(name)
            if words & PLACES and any("<bbox>" in text or "<ref-object>" in text for text in self.conversation.texts()):
                raise self._refusal(
                    [name], "holds boxes, which each model spells its own way; write them into the text"
                )
            if name in TEMPLATE_SWITCHES:
                raise self._refusal([name], "sets a switch of the template for one row; set it in data.template_args")
            spelled = str(value).strip().lower()
            judges = name == "label" and spelled in ("0", "1", "0.0", "1.0") and self.has_question and self._answers()
            masks = (words & MASK or name in ("train", "trainable")) and spelled not in ("1", "1.0", "user")
            if judges or masks:
                settings: Columns | None = (
                    None if isinstance(value, list | dict) or "mask" in name else {"desirable": name}
                )
                raise self._refusal([name], "may say whether the answer is to be learnt", settings)

    def _check_question(self, doubted: dict[str, Any]) -> None:
        shown = "\n".join(turn.text() for turn in self.conversation.turns if turn.role != "assistant")
        missing = {name: value for name, value in doubted.items() if not all(own in shown for own in _texts_in(value))}
        if chats := [name for name in missing if name in CHAT and not self._repeats_answers(missing[name])]:
            raise self._refusal(chats[:1], "may belong to the conversation too")
        before = [name for name in missing if _name_words(name) & CONTEXT or self._may_be_passage(name, missing[name])]
        asking = [name for name in missing if name not in before and self._may_ask(name, missing[name])]
        choices = [name for name in missing if _name_words(name) & CHOICES or name in LETTERS]
        choices = [name for name in choices if name not in (*before, *asking)]
        if not (names := [*before, *asking, *choices]):
            return
        if self.has_question and self.question is None:
            raise self._refusal(names, "may be the question, its context or its choices; write it into the messages")
        pieces = [*(f"{{{name}}}" for name in (*before, *asking)), *filter(None, [self.question])]
        join = "\n".join([*pieces, *(f"{{{name}}}" for name in choices)])
        prompt = names[0] if join == f"{{{names[0]}}}" and isinstance(missing[names[0]], str) else join
        raise self._refusal(names, "may be the question, its context or its choices", {"prompt": prompt})

    def _may_be_passage(self, name: str, value: Any) -> bool:
        """`text` beside a question and its answer, unless it is those two written out, as in Alpaca."""
        if name not in COLUMNS["text"] or self.question is None or self.is_alpaca:
            return False
        return not self._repeats_answers(value) or not any(
            turn.text().strip() in str(value) for turn in self.conversation.turns if turn.role == "user"
        )

    def _repeats_answers(self, value: Any) -> bool:
        written = "\n".join(_texts_in(value))
        return all(turn.text().strip() in written for turn in self.conversation.turns if turn.role == "assistant")

    def _may_ask(self, name: str, value: Any) -> bool:
        if _name_words(name) & QUESTION:
            return True
        if self.has_question or not self._answers() or not isinstance(value, str):
            return False
        return value.rstrip().endswith(("?", "？")) or bool(self.is_reply and _name_words(name) and _has_words(value))

    def _check_answer(self, doubted: dict[str, Any]) -> None:
        if self._answers() or not doubted:
            return
        candidates = [name for name, value in doubted.items() if not isinstance(value, bool)]
        if not candidates:
            return
        name = max(candidates, key=lambda name: len(str(doubted[name])))
        asks = self.has_question or any(
            turn.role == "user" and not self.conversation.media() for turn in self.conversation.turns
        )
        problem = "may be the answer, which is empty" if asks else "may be the text, since its media have no text"
        raise self._refusal([name], problem, {"completion" if asks else "text": name})

    def _answers(self) -> bool:
        spoken = (turn for turn in self.conversation.turns if turn.role in ("assistant", PLAIN))
        return any(turn.text().strip() or turn.calls or turn.thought for turn in spoken)


@lru_cache(maxsize=2**12)
def _name_words(name: str) -> frozenset[str]:
    """None for a name that only tells something about a column."""
    words = frozenset(re.split(r"[\W\d_]+", name))
    return frozenset() if words & ABOUT else words


def _time_meaning(name: str) -> str:
    if name in ("offset", "duration"):
        return name
    return "start" if re.search("start|begin", name) else "end"


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(entry)
    elif value is not None:
        yield str(value).strip()


def _is_sentence(value: Any) -> bool:
    return isinstance(value, str) and (value.endswith("?") or value.count(" ") >= SENTENCE_WORDS - 1)


def _has_words(text: str) -> bool:
    return any(letter.isalpha() for letter in text)


def _is_address(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://", "data:"))
