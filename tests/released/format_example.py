"""The format of 0.1.0's `extending.md`, as it stood there."""

from motley.data import formats
from motley.data.formats.file import Row
from motley.data.problems import BadSample


class Pairs:
    def recognises(self, file):
        return file.head.startswith(b"# pairs")

    def rows(self, file):
        for number, line in enumerate(file.text(), 1):
            if line.strip() and not line.startswith("#"):
                prompt, arrow, completion = map(str.strip, line.partition("=>"))
                value = {"prompt": prompt, "completion": completion}
                yield Row(f"line {number}", value if arrow else BadSample("no arrow", "it lacks =>"), len(line))


formats.register(Pairs())
