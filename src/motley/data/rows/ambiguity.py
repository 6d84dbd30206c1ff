"""Whether a column that was left unread may well belong in the sample, and the line of the recipe that settles it."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from motley.data.conversation import PLAIN, Conversation
from motley.data.media.locations import kind_by_name, looks_like_media
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import IMAGE, VIDEO
from motley.data.problems import BadSample
from motley.data.rows.keys import REJECTED, is_harmless, is_sentence, nested_names, texts_in
from motley.data.rows.messages import MEANINGFUL_KEYS
from motley.data.rows.videos import SAMPLING_KEY
from motley.recipe.columns import COLUMNS, KNOWN
from motley.recipe.files import inline
from motley.recipe.schema import Columns

AMBIGUOUS = "ambiguous row"
CAPTION_CHARACTERS = 300  # a longer plain text is a document, whatever its address ends in

Cells = dict[str, Any]  # by column


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What a column may hold, by the words in its name.
CONTEXT = _words(
    "context contexts ctx passage passages paragraph paragraphs document documents article background evidence hint "
    "premise story table schema knowledge history system"
)
QUESTION = _words("question questions query prompt instruction instructions problem request input inputs hypothesis")
CHOICES = _words("choice choices option options candidates endings distractor distractors opa opb opc opd")
MASK = _words("mask masks masked weight weights loss desirable")
BOXES = _words("objects bbox bboxes box boxes regions")
MEDIA = frozenset[str]().union(*(modality.hints for modality in MODALITIES.values()))
FRAMES = _words("frames video videos")
# Words that make a name one about such a column, as in `question_type`.
ABOUT = _words("type types category class score scores level difficulty answer answers quality rating ratings")
ORIGINS = _words("url urls link path paths file filename name id key source origin")  # as a name's last word

# What a column may hold, by its whole name.
PASSAGES = frozenset((*COLUMNS["text"], "source_text", "src_text"))
CHOICE_NAMES = _words("a b c d e answer_choices answer_options")
CHATS = _words("messages conversation conversations texts chosen tools functions")
TIMES = re.compile(
    r"offset|((audio|video|segment|seg|clip|t|time)_)?(start|begin|end|stop)(_(time|s|secs?|seconds|ms|sample))?"
)
TEMPLATE_SWITCHES = ("chat_template_kwargs", "enable_thinking", "reasoning_effort")


def columns_line(columns: Columns) -> str:
    """The setting as it would stand in a recipe."""

    def written(column: str | None) -> str:
        is_join = column is not None and "{" in column
        return json.dumps(column, ensure_ascii=False) if is_join else inline(column)

    entries = ", ".join(f"{meaning}: {written(column)}" for meaning, column in columns.items())
    return f"data.columns: {{{entries}}}"


@dataclass(frozen=True)
class UnreadColumns:
    """The columns of one row that its conversation was made without."""

    cells: Cells
    conversation: Conversation
    columns: Columns  # the recipe's setting
    displaced: frozenset[str]  # columns in whose place the recipe names another, which this row has
    question_join: str | None  # the columns that the question came from, as a join; None if it came from messages
    has_question: bool
    is_reply: bool  # the answer stands in a column that implies a question, as `response` does
    is_alpaca: bool
    needs_answer: bool  # false if the row is only a prompt

    def check(self) -> list[str]:
        """Raises `BadSample` if a column may belong in the sample. Returns the names that are worth a mention."""
        settled = self.displaced | REJECTED
        doubted = {name: value for name, value in self.cells.items() if name not in settled}
        self._check_media(doubted)
        self._check_times(doubted)
        doubted = {name: value for name, value in doubted.items() if not is_harmless(name) or is_sentence(value)}
        self._check_masks(doubted)
        self._check_question(doubted)
        if self.needs_answer:
            self._check_answer(doubted)
        notable = {name for name, value in self.cells.items() if name in doubted or _is_notable(name, value)}
        if any(medium.kind == VIDEO for medium in self.conversation.media()):
            notable.update(filter(SAMPLING_KEY.fullmatch, self.cells))
        return sorted(notable)

    def _refusal(self, names: list[str], problem: str, cure: Columns | None = None) -> BadSample:
        listed = ", ".join(f"`{name}`" for name in names)
        to_read = f"To read it, set `{columns_line(self.columns | cure)}`. " if cure else ""
        to_ignore = f"To leave it out, set `data.ignore: {inline(names)}`"
        return BadSample(AMBIGUOUS, f"{listed} {problem}. {to_read}{to_ignore}")

    def _check_media(self, doubted: Cells) -> None:
        has_media = bool(self.conversation.media())
        is_document = self.conversation.plain and len(self.conversation.turns[0].text()) > CAPTION_CHARACTERS
        for name, value in doubted.items():
            words = _split(name)
            names_origin = name.rpartition("_")[2] in ORIGINS
            if names_origin and (has_media or (is_document and not words & MEDIA)):
                continue
            if not (looks_like_media(value) or name in MEDIA or (words & MEDIA and _is_address(value))):
                continue
            kind = kind_by_name(value) or _hinted_kind(words)
            if kind == IMAGE and words & FRAMES and isinstance(value, list):
                kind = VIDEO
            if has_media:
                raise self._refusal([name], "seems to hold further media; list all of a row's under one column")
            raise self._refusal([name], "seems to hold media, but is not read", {kind: name})

    def _check_times(self, doubted: Cells) -> None:
        names = [name for name in doubted if TIMES.fullmatch(name)]
        timed = (
            [medium.kind for medium in self.conversation.media() if MODALITIES[medium.kind].is_timed] if names else []
        )
        if VIDEO not in timed:  # they say where a clip came from
            names = [name for name in names if not name.startswith("video_")]
        if not names or not timed:
            return
        if "duration" in doubted:
            names.append("duration")
        noun = MODALITIES[timed[0]].noun
        problem = f"may name a stretch of the {noun}, or where a {noun} that is cut already came from"
        if any(name.endswith(("_ms", "_sample")) for name in names):
            raise self._refusal(names, f"{problem}, and only seconds are read")
        raise self._refusal(names, problem, {_time_meaning(name): name for name in names})

    def _check_masks(self, doubted: Cells) -> None:
        """Also refuses the other columns that would change what an answer is: boxes, and the template's switches."""
        for name, value in doubted.items():
            if _subject_words(name) & BOXES and self._has_box_marks():
                raise self._refusal(
                    [name], "holds boxes, which each model spells its own way; write them into the text"
                )
            if name in TEMPLATE_SWITCHES:
                raise self._refusal([name], "sets a switch of the template for one row; set it in data.template_args")
            if self.needs_answer and self._may_be_mask(name, value):
                is_readable = not isinstance(value, list | dict) and "mask" not in name  # a mask may read either way
                cure: Columns | None = {"desirable": name} if is_readable else None
                raise self._refusal([name], "may say whether the answer is to be learnt", cure)

    def _has_box_marks(self) -> bool:
        return any("<bbox>" in text or "<ref-object>" in text for text in self.conversation.texts())

    def _may_be_mask(self, name: str, value: Any) -> bool:
        spelled = str(value).strip().lower()
        if name == "label":
            if self.conversation.plain or not self._has_answer():
                return False
            return spelled == "false" or (self.has_question and spelled in ("0", "1", "0.0", "1.0"))
        has_mask_name = bool(_subject_words(name) & MASK) or name in ("train", "trainable")
        return has_mask_name and spelled not in ("1", "1.0", "user")  # these ask for what happens anyway

    def _check_question(self, doubted: Cells) -> None:
        prompt = "\n".join(turn.text() for turn in self.conversation.turns if turn.role != "assistant")
        missing = {name: value for name, value in doubted.items() if not _is_within(value, prompt)}
        for name, value in missing.items():
            if name in CHATS and not self._repeats_answers(value):
                raise self._refusal([name], "may belong to the conversation too")

        before: list[str] = []
        questions: list[str] = []
        after: list[str] = []
        for name, value in missing.items():
            if _subject_words(name) & CONTEXT or self._may_be_passage(name, value):
                before.append(name)
            elif self._may_be_question(name, value):
                questions.append(name)
            elif _subject_words(name) & CHOICES or name in CHOICE_NAMES:
                after.append(name)
        before += questions
        names = before + after
        if not names:
            return

        problem = "may be the question, its context or its choices"
        if self.has_question and self.question_join is None:
            raise self._refusal(names, f"{problem}; write it into the messages")
        if self.question_join is None and len(names) == 1 and isinstance(missing[names[0]], str):
            raise self._refusal(names, problem, {"prompt": names[0]})
        lines = [*map(_in_braces, before), self.question_join, *map(_in_braces, after)]
        raise self._refusal(names, problem, {"prompt": "\n".join(line for line in lines if line)})

    def _may_be_passage(self, name: str, value: Any) -> bool:
        """`text` beside a question and its answer, unless it is those two written out, as in Alpaca."""
        if name not in PASSAGES or self.question_join is None or self.is_alpaca:
            return False
        questions = [turn.text().strip() for turn in self.conversation.turns if turn.role == "user"]
        repeats_question = any(question in str(value) for question in questions)
        return not (repeats_question and self._repeats_answers(value))

    def _repeats_answers(self, value: Any) -> bool:
        written = "\n".join(texts_in(value))
        return all(turn.text().strip() in written for turn in self.conversation.turns if turn.role == "assistant")

    def _may_be_question(self, name: str, value: Any) -> bool:
        """By its name; or by its text, in a row that has an answer but no question."""
        if _subject_words(name) & QUESTION:
            return True
        lacks_answer = self.needs_answer and not self._has_answer()
        if self.has_question or lacks_answer or not isinstance(value, str):
            return False
        if value.rstrip().endswith(("?", "？")):
            return True
        return self.is_reply and bool(_subject_words(name)) and any(letter.isalpha() for letter in value)

    def _check_answer(self, doubted: Cells) -> None:
        """In a row whose answer is empty, the longest unread cell may be that answer."""
        candidates = [name for name, value in doubted.items() if not isinstance(value, bool)]
        if not candidates or self._has_answer():
            return
        longest = max(candidates, key=lambda name: len(str(doubted[name])))
        has_user_turn = any(turn.role == "user" for turn in self.conversation.turns)
        if self.has_question or (has_user_turn and not self.conversation.media()):
            raise self._refusal([longest], "may be the answer, which is empty", {"completion": longest})
        raise self._refusal([longest], "may be the text, since its media have no text", {"text": longest})

    def _has_answer(self) -> bool:
        answers = (turn for turn in self.conversation.turns if turn.role in ("assistant", PLAIN))
        return any(turn.text().strip() or turn.calls or turn.thought for turn in answers)


def _is_notable(name: str, value: Any) -> bool:
    """A harmless name such as `metadata` may still hold keys that would have been read beside it."""
    if not is_harmless(name):
        return True
    return any(inner in KNOWN or inner in MEANINGFUL_KEYS or inner == "label" for inner in nested_names(value))


@lru_cache(maxsize=2**12)
def _split(name: str) -> frozenset[str]:
    return frozenset(re.split(r"[\W\d_]+", name))


def _subject_words(name: str) -> frozenset[str]:
    """The words of a name. One that only tells something about another column has none."""
    words = _split(name)
    return frozenset() if words & ABOUT else words


def _hinted_kind(words: frozenset[str]) -> str:
    hinted = [kind for kind, modality in MODALITIES.items() if words & modality.hints]
    return hinted[-1] if hinted else IMAGE


def _time_meaning(name: str) -> str:
    if name in ("offset", "duration"):
        return name
    return "start" if re.search("start|begin", name) else "end"


def _in_braces(name: str) -> str:
    return "{" + name + "}"


def _is_within(value: Any, text: str) -> bool:
    return all(piece in text for piece in texts_in(value))


def _is_address(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://", "data:"))
