"""Training images a second: python benchmarks/resnet_speed.py DATA"""

import ctypes
import functools
import sys
from pathlib import Path

import keras
import torch
from common import cpu_seconds, median_seconds, record
from torch import nn

import keras_boostres as kb

BATCH, STEPS = 128, 4

# By default glibc returns PyTorch's activations to the system, and it faults them in every step.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


class TorchBlock(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.branch = nn.Sequential(
            *(nn.Conv2d(before, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width)),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(before, width, 1, stride)
        self.theta = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return torch.relu((1 - self.theta) * self.shortcut(x) + self.branch(x))


def torch_pass(images):
    """The shrinkage network on batches that are ready in memory, with no augmentation."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *map(TorchBlock, widths[:-1], widths[1:]),
        *(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
    pixels = torch.tensor(images.pixels).permute(0, 3, 1, 2) / 127.5 - 1
    batches = list(zip(pixels.split(BATCH), torch.tensor(images.labels).split(BATCH), strict=True))

    def one_pass():
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

    return one_pass


def keras_pass(name, images):
    """An epoch as `boostres zoo run` trains it, input pipeline included."""
    model = kb.zoo.create(name)
    optimizer = keras.optimizers.SGD(0.01, 0.9, nesterov=True)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    batches = images.batches(BATCH, shuffle=True, shift=2, flip=True)
    return functools.partial(model.fit, batches, shuffle=False, verbose=0)


test = kb.data.read_images(Path(sys.argv[1]) / "images/cifar10/test.parquet")["test"]
sample = kb.data.Images(test.pixels[: BATCH * STEPS], test.labels[: BATCH * STEPS])
passes = {n: keras_pass(n, sample) for n in ["resnet20", "resnet20_shrinkage", "resnet20_shared"]}
timings = median_seconds(passes | {"pytorch": torch_pass(sample)}, rounds=5, timer=cpu_seconds)
record("resnet_speed", [{name: round(len(sample) / t) for name, t in timings.items()}])
