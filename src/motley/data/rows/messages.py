"""Messages, their parts and their tool calls, however a row spells them."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from motley.data.conversation import PLAIN, Call, Media, Part, Turn, with_turn_media
from motley.data.media.locations import is_named_as_image, looks_like_media
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import VIDEO
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.keys import Keys, is_empty, is_harmless, is_sentence, nested_names, texts_in
from motley.data.rows.references import ReferenceReader
from motley.data.rows.videos import VideoReader
from motley.errors import either, excerpt

CALL = "call"  # the role of a message that is only a tool call, and the kind of such a part
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_call", "function_call"), CALL),
    "pretrain": PLAIN,
}
SPEAKERS = {name: role for name, role in ROLES.items() if role in ("user", "assistant", "system")}
TEXT = "text"
THOUGHT = "thought"
PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "think"), THOUGHT),
    "tool_call": CALL,
    **{name: kind for kind, modality in MODALITIES.items() for name in modality.part_types},
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
CALL_KEYS = ("tool_calls", "function_call")
# Each trainer's way to say whether a turn is learnt, with the value that means yes.
MASK_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn", "compute_loss", "supervised"), True),
    **dict.fromkeys(("masked", "ignore_loss", "no_loss"), False),
}
QUESTION_KEYS = ("user", "human", "input", "query", "question", "prompt")  # of a pair of turns in one object
ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "response", "answer")
MEDIA_KEYS = tuple(name for modality in MODALITIES.values() for name in modality.columns)
# An object with one of these in it matters, even under a harmless name such as `metadata`.
MEANINGFUL_KEYS = frozenset((*CONTENT_KEYS, *THOUGHT_KEYS, *CALL_KEYS, *MASK_KEYS, *MEDIA_KEYS, "arguments"))
# Logs keep several words under these, or repeat the answer there.
WORDY_KEYS = frozenset(("annotations", "logprobs", "header", "country", "state"))

_KINDS_BY_TAG = {modality.tag: kind for kind, modality in MODALITIES.items()}
_TAGGED_MEDIUM = re.compile(rf"<(?P<tag>{'|'.join(_KINDS_BY_TAG)})>(?P<reference>[^<>]+)</(?P=tag)>")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and _lowered(Keys(value).take(*ROLE_KEYS)) in ROLES


class MessageReader:
    """Reads the messages of one row, and collects the keys in them that it leaves unread."""

    def __init__(self, ignored: Collection[str] = (), is_image: Callable[[str], bool] = is_named_as_image) -> None:
        self.ignored = ignored
        self.is_image = is_image
        self.unread: set[str] = set()
        self.asks_to_learn_a_question = False

    @property
    def references(self) -> ReferenceReader:
        return ReferenceReader(self.ignored, self._report_unread)

    @property
    def videos(self) -> VideoReader:
        return VideoReader(self.references, self.is_image, self.unread)

    def media_in(self, cell: Any, kind: str) -> list[Media]:
        """The media that a row or a turn lists under one key."""
        if kind == VIDEO:
            return self.videos.all_of(cell)
        return [Media(reference, kind) for reference in self.references.all_of(cell)]

    def turns(self, messages: Sequence[Any]) -> list[Turn]:
        """A message that is only a tool call joins the assistant's turn before it, if there is one."""
        turns: list[Turn] = []
        for message in messages:
            for turn in self._turns_of(message):
                if turn.role != CALL:
                    turns.append(turn)
                elif turns and turns[-1].role == "assistant":
                    turns[-1] = _with_further_calls(turns[-1], turn)
                else:
                    turns.append(replace(turn, role="assistant"))
        return turns

    def _turns_of(self, message: Any) -> list[Turn]:
        """One turn, or more for an entry that holds a question together with its answer."""
        match message:
            # Nearly all messages are this simple, so they are spared the accounting of keys.
            case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)} if (
                len(message) == 2 and role in SPEAKERS and "</" not in text
            ):
                return [Turn(SPEAKERS[role], (cells.text_of(text),), supervised=SPEAKERS[role] == "assistant")]
            case [question, answer] if not is_message(question):
                return self._pair(question, answer)
            case dict():
                keys = Keys(message, self.ignored)
                is_pair = not keys.first(*ROLE_KEYS) and keys.first(*QUESTION_KEYS, *ANSWER_KEYS)
                turns = self._pair_in_object(keys) if is_pair else [self._turn(keys)]
                self._report_unread(keys, lacks_text=not all(turn.text() for turn in turns))
                return turns
        raise BadSample("not a message", f"expected an object with `role` and `content`, got {excerpt(message)}")

    def _pair(self, question: Any, answer: Any) -> list[Turn]:
        return self.turns([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])

    def _pair_in_object(self, keys: Keys) -> list[Turn]:
        turns = self._pair(keys.take(*QUESTION_KEYS), keys.take(*ANSWER_KEYS))
        if (system := keys.take("system")) is not None:
            turns.insert(0, Turn("system", (cells.text_of(system),)))
        return turns

    def _report_unread(self, keys: Keys, lacks_text: bool = False) -> None:
        """Notes the unread keys of a turn or part that are worth a refusal."""
        for name, value in keys.unread.items():
            if _may_matter(name, value, lacks_text):
                self.unread.add(name)

    def _turn(self, keys: Keys) -> Turn:
        written_role = keys.take(*ROLE_KEYS)
        role = ROLES.get(_lowered(written_role))
        if written_role is None:
            raise BadSample("unknown role", f"a message has no `role`; its keys with a value are {list(keys.values)}")
        if role is None:
            raise BadSample("unknown role", f"{excerpt(written_role)} is not {either(ROLES)}")
        supervised = self._is_supervised(keys, is_models=role in ("assistant", CALL, PLAIN))
        if role == CALL:
            return replace(self._call_message(keys.take(*CONTENT_KEYS)), supervised=supervised)

        turn = replace(self._content(keys, role), supervised=supervised)
        if role == "tool":
            call_id = _optional_text(keys.take("tool_call_id"))
            turn = replace(turn, call_id=call_id, tool_name=_optional_text(keys.take("name")))
        if role == "assistant":
            thought = turn.thought or cells.text_of(keys.take(*THOUGHT_KEYS) or "")
            turn = replace(turn, thought=thought, calls=turn.calls + self._calls(keys.take(*CALL_KEYS)))
        if media := self._named_media(keys):
            turn = with_turn_media(turn, media)
        if role == "assistant" and any(isinstance(part, Media) for part in turn.parts):
            raise BadSample("unsupported message", "an answer holds an image, a video or a clip")
        return turn

    def _is_supervised(self, keys: Keys, is_models: bool) -> bool:
        """Only what the model says is ever learnt, and that unless any mask says no."""
        masks = [name for name in MASK_KEYS if name in keys.values]
        says_yes = [cells.switch_of(keys.take(name), name) == MASK_KEYS[name] for name in masks]
        if not is_models and any(says_yes):
            self.asks_to_learn_a_question = True
        return is_models and all(says_yes)

    def _content(self, keys: Keys, role: str) -> Turn:
        """A turn with the parts of its content, and with the thoughts and calls that stood among them."""
        message_type = _lowered(keys.values.get("type"))
        if message_type in MODALITIES:  # the message is its own one part
            keys.take("type")
            return Turn(role, (self._medium(keys, message_type),))
        if message_type in (TEXT, "message"):
            keys.take("type")
        content = keys.take(*CONTENT_KEYS)
        if role == "tool" and not _is_list_of_parts(content):
            return Turn(role, (cells.json_or_text(content),))

        parts: list[Part] = []
        thought = ""
        calls: list[Call] = []
        for entry in cells.as_list(content):
            kind, value = self._part(entry)
            if kind in (THOUGHT, CALL) and role != "assistant":
                raise BadSample("unsupported message", f"a turn of the {role} holds a {kind}")
            if kind == THOUGHT:
                thought += value
            elif kind == CALL:
                calls += value
            elif kind == TEXT and role == "user":
                parts += _with_tagged_media(value)
            else:
                parts.append(value)
        return Turn(role, tuple(parts), thought=thought, calls=tuple(calls))

    def _part(self, entry: Any) -> tuple[str, Any]:
        """The kind of an entry of a turn's content, and its text, its calls or its medium."""
        if not isinstance(entry, dict):
            return TEXT, cells.text_of(entry)
        keys = Keys(entry, self.ignored)
        written_type = _lowered(keys.take("type") or keys.first(*PART_TYPES) or TEXT)
        kind = PART_TYPES.get(written_type, written_type)
        value: Part | tuple[Call, ...]
        if kind == TEXT:
            value = cells.text_of(keys.take(written_type, *CONTENT_KEYS))
        elif kind == THOUGHT:
            value = cells.text_of(keys.take(written_type, *CONTENT_KEYS, *THOUGHT_KEYS))
        elif kind == CALL:
            value = self._calls(keys.take(written_type, *CONTENT_KEYS)) or (self._call_in(keys, entry),)
        else:
            value = self._medium(keys, kind)
        self._report_unread(keys, lacks_text=value == "")
        return kind, value

    def _medium(self, keys: Keys, kind: str) -> Media:
        if kind not in MODALITIES:
            raise BadSample(
                "unsupported media", f"a part of type {excerpt(kind)}; text, images, video and audio are read"
            )
        if kind == VIDEO:
            return self.videos.take(keys)
        reference = self.references.take(keys)
        if not MODALITIES[kind].is_timed or "offset" not in keys.values:
            return Media(reference, kind)
        offset = cells.seconds_of(keys.take("offset"), "offset")
        duration = cells.seconds_of(keys.take("duration"), "duration")
        return Media(reference, kind, offset or 0.0, duration or None)

    def _named_media(self, keys: Keys) -> list[Media]:
        """The media that a turn names beside its content, as under `images`."""
        media = []
        for kind, modality in MODALITIES.items():
            if not keys.unread.keys().isdisjoint(modality.columns):
                media += self.media_in(keys.take(*modality.columns), kind)
        return [self.videos.with_settings(medium, keys) if medium.kind == VIDEO else medium for medium in media]

    def _call_message(self, content: Any) -> Turn:
        """ShareGPT and ms-swift write a call as JSON, in a message of its own."""
        thought = ""
        if isinstance(content, str) and (match := _THOUGHT_BEFORE_CALL.match(content)):
            thought = cells.text_of(match[1].strip())
            content = content[match.end() :]
        calls = self._calls(content)
        if not calls:
            raise BadSample("not a tool call", "the message is empty")
        return Turn(CALL, ("",), thought=thought, calls=calls)

    def _calls(self, value: Any) -> tuple[Call, ...]:
        entries = cells.as_list(cells.decoded_object(value))
        return tuple(self._call(cells.decoded_object(entry)) for entry in entries if not is_empty(entry))

    def _call(self, entry: Any) -> Call:
        if not isinstance(entry, dict):
            raise BadSample("not a tool call", f"expected an object with `name` and `arguments`, got {excerpt(entry)}")
        keys = Keys(entry, self.ignored)
        call = self._call_in(keys, entry)
        self._report_unread(keys)
        return call

    def _call_in(self, outer: Keys, entry: dict[str, Any]) -> Call:
        """The name and the arguments stand in the entry itself, or under its `function`."""
        outer.take("type")
        function = cells.decoded_object(outer.take("function"))
        inner = Keys(function, self.ignored) if isinstance(function, dict) else outer
        name = inner.take("name")
        written = inner.take("arguments", "parameters", "args")
        arguments = {} if written is None else cells.decoded_object(written)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            detail = f"expected a `name`, and `arguments` as an object, got {excerpt(entry, 80)}"
            raise BadSample("not a tool call", detail)
        call = Call(cells.text_of(name), arguments, _optional_text(outer.take("id", "call_id")))
        self._report_unread(inner)
        return call


def tools_of(value: Any) -> tuple[dict[str, Any], ...]:
    """A row's tools in OpenAI's form, which templates expect. Some data sets give bare functions, or JSON in a text."""
    return tuple(_tool(cells.decoded_object(entry)) for entry in cells.as_list(cells.decoded_object(value)))


def _tool(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict) or not entry.keys() & {"function", "name"}:
        raise BadSample("not a tool", f"expected a function's schema under `tools`, got {excerpt(entry)}")
    if "function" in entry:
        return entry
    return {"type": "function", "function": {key: value for key, value in entry.items() if key != "type"}}


def _with_further_calls(answer: Turn, calling: Turn) -> Turn:
    return replace(
        answer,
        calls=answer.calls + calling.calls,
        thought=answer.thought + calling.thought,
        supervised=answer.supervised and calling.supervised,
    )


def _may_matter(name: str, value: Any, lacks_text: bool) -> bool:
    """Even a harmless name may hold an attachment, a mask, or the text of a turn that has no other."""
    if not is_harmless(name) or name == "file":
        return True
    if name in WORDY_KEYS:
        return False
    if name.rpartition("_")[2] in ("path", "url", "file", "filename", "name", "bytes") and looks_like_media(value):
        return True
    if lacks_text and any(map(is_sentence, texts_in(value))):
        return True
    return not MEANINGFUL_KEYS.isdisjoint(nested_names(value))


def _is_list_of_parts(content: Any) -> bool:
    """A tool's result may also be any other JSON."""
    if not isinstance(content, list):
        return False
    return all(isinstance(entry, dict) and str(entry.get("type")) in PART_TYPES for entry in content)


def _with_tagged_media(text: str) -> Iterator[Part]:
    """Qwen-VL and Qwen-Audio name media in the text, as `<img>cat.jpg</img>`."""
    done = 0
    for match in _TAGGED_MEDIUM.finditer(text):
        reference = match["reference"]
        if not looks_like_media(reference) and "://" not in reference:
            continue
        if match.start() > done:
            yield text[done : match.start()]
        yield Media(reference, _KINDS_BY_TAG[match["tag"]])
        done = match.end()
    if done < len(text) or not text:
        yield text[done:]


def _lowered(value: Any) -> str:
    return str(value).strip().lower()


def _optional_text(value: Any) -> str | None:
    return None if value is None else cells.text_of(value)
