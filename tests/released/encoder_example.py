"""The encoder of 0.1.0's `extending.md`, as it stood there."""

import numpy as np
import torch

from motley.models import encoders
from motley.models.blueprint import Network
from motley.models.encoders.protocol import EncoderBlueprint


class Quarters(Network):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 5, device="meta")  # Motley gives it memory and values

    def forward(self, colours):  # what `prepare` returned, by name, on the device
        return self.linear(colours.flatten(0, 2))  # [features of all images, width]


class QuartersBlueprint(EncoderBlueprint):
    width = 5

    def __init__(self, source, config, settings):
        self.source = source

    def build(self):
        return Quarters()

    def pretrained(self, name, shape):
        return None  # no weight comes from a file

    def patches(self, width, height):
        return 2, 2  # from an image's size alone

    def prepare(self, images):  # in the data workers
        return {"colours": np.stack([np.float32(image.resize((2, 2))) / 255 for image in images])}


encoders.register("resnet", QuartersBlueprint)  # for folders whose config.json has this model_type
