"""Chat templates that several tests use."""

from importlib.util import find_spec
from pathlib import Path

TRL_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role | upper }}:{% for p in m.content | selectattr('type', 'equalto', 'image') %}"
    "{{ '<image>\\n' }}{% endfor %}{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p['text'] }}"
    "{% endfor %} {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
ENDS = ("<unk>", "<s>", "</s>")
