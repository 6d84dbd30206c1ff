"""Keys of rows, turns and parts: taking them one by one, and telling which of the rest cannot matter."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from motley.recipe.columns import COLUMNS, column_name

IDENTIFIERS = "id ids uid uuid guid idx index key hash md5 sha1 sha256 identifier fingerprint ip version revision"
SOURCES = "source sources origin url link dataset subset split license licence model language lang locale country"
SIZES = "width height size bytes length len duration count counter pixels tokens usage rate channels"
NAMES = "name names author speaker annotator path file filename format mime"
TIMES = "timestamp date datetime created updated modified"
# A name is harmless if its last word is one of these, as in `question_id` and `original_width`.
HARMLESS_ENDINGS = frozenset(f"{IDENTIFIERS} {SOURCES} {SIZES} {NAMES} {TIMES}".split())
HARMLESS_BEGINNINGS = frozenset(("num", "n", "created", "updated", "modified"))
# What OpenAI's API and WildChat record beside a message.
LOGGED = (
    "annotations cache_control detail finish_reason logprobs metadata parallel_tool_calls status signature "
    "temperature top_p header redacted state toxic turn openai_moderation detoxify_moderation time"
)
HARMLESS_NAMES = frozenset(LOGGED.split())
# The worse answer of a pair, which cross-entropy has no use for.
REJECTED = frozenset(COLUMNS["rejected"])
SENTENCE_WORDS = 5


def is_empty(value: Any) -> bool:
    """Absent, null and empty values read alike. Zero and false are values."""
    is_nan = value != value  # which pandas writes for null
    return is_nan or (not value and not isinstance(value, int | float))


@lru_cache(maxsize=2**12)
def is_harmless(name: str) -> bool:
    """Whether a key's name alone marks it as an id, a source, a size, a name or a time of creation."""
    words = re.split(r"[_.:]", name)
    has_harmless_beginning = len(words) > 1 and words[0] in HARMLESS_BEGINNINGS
    return name in HARMLESS_NAMES or words[-1] in HARMLESS_ENDINGS or has_harmless_beginning


def is_sentence(value: Any) -> bool:
    """Whether a value reads like a question or an answer, and not like an id or a name."""
    return isinstance(value, str) and (value.endswith("?") or value.count(" ") >= SENTENCE_WORDS - 1)


def texts_in(value: Any) -> Iterator[str]:
    """All values within lists and objects, as texts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for entry in value:
            yield from texts_in(entry)
    elif value is not None:
        yield str(value).strip()


def nested_names(value: Any) -> Iterator[str]:
    """The keys that have a value in an object, and in the objects within it."""
    if not isinstance(value, dict):
        return
    for written, entry in value.items():
        if not is_empty(entry):
            yield column_name(str(written))
            yield from nested_names(entry)


class Keys:
    """An object's keys, whatever their case and spacing, and which of them are still unread."""

    def __init__(self, fields: dict[Any, Any], ignored: Collection[str] = ()) -> None:
        self.names: set[str] = set()  # with those whose value is empty
        self.values: dict[str, Any] = {}  # without them
        for written, value in fields.items():
            name = column_name(str(written))
            if name in ignored:
                continue
            self.names.add(name)
            if is_empty(value):
                continue
            if self.values.setdefault(name, value) != value:  # such as `Text` beside `text`
                self.values[f"{name} (again)"] = value
        self.unread = dict(self.values)

    def first(self, *names: str) -> str | None:
        """The first of these names that has a value."""
        for name in names:
            if name in self.values:
                return name
        return None

    def take(self, *names: str) -> Any:
        """The value of the first of these names that has one, or None. The others stay unread unless they repeat it."""
        found = self.first(*names)
        if found is None:
            return None
        value = self.values[found]
        for name in names:
            if name in self.unread and (name == found or self.unread[name] == value):
                del self.unread[name]
        return value
