"""The stock vision-language classes that Motley starts from and exports to."""

LLAVA, AYA_VISION = STOCK_TYPES = ("llava", "aya_vision")
OWN = "motley"  # the type of an export that none of them fits

# What the keys of each part begin with, in the files of both.
LANGUAGE_BODY = "language_model.model."
LANGUAGE_HEAD = "language_model."
TOWER = "vision_tower."
PROJECTOR = "multi_modal_projector."
