"""Trains the bundled demo on Fashion-MNIST, and writes pipeline/demo/.

Needs PyTorch and Debian's dataset-fashion-mnist. From the checkout: python -m docs.make_demo
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import DType, Format, Graph, Model, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.operator import Activation

DEMO = Path(__file__).resolve().parent.parent / "pipeline" / "demo"
SAMPLES, EPOCHS, BATCH, FEATURES = 400, 4, 96, 96


def images(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Pixels from 0 to 1 as [sample, 28, 28, 1], and labels."""

    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return pixels.astype(np.float32) / 255, read("labels-idx1", 8).astype(np.int64)


class Conv(nn.Module):
    """A convolution with LiteRT's SAME padding, a batch norm and, unless linear, a ReLU6."""

    def __init__(
        self, before: int, after: int, size: int, stride: int = 1, *, linear: bool = False
    ) -> None:
        super().__init__()
        self.depthwise, self.stride, self.linear = size > 1 and before > 1, stride, linear
        padding = size // 2 if stride == 1 else 0
        groups = before if self.depthwise else 1
        self.conv = nn.Conv2d(before, after, size, stride, padding, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(after)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.conv(x if self.stride == 1 else nn.functional.pad(x, (0, 1, 0, 1))))
        return x if self.linear else nn.functional.relu6(x)

    def export(self, b: Builder, x: Tensor, name: str) -> Tensor:
        """One operator, with the batch norm folded into its weights."""
        folded = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
        weights, bias = folded.weight.detach().numpy(), folded.bias.detach().numpy()
        fields = {
            "strideH": self.stride,
            "strideW": self.stride,
            "fusedActivationFunction": int(Activation.NONE if self.linear else Activation.RELU6),
        }
        code, table, axes = "CONV_2D", "Conv2DOptions", (0, 2, 3, 1)
        if self.depthwise:
            code, table, axes = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", (1, 2, 3, 0)
            fields["depthMultiplier"] = 1
        weights = np.ascontiguousarray(weights.transpose(axes))
        inputs = x, constant(f"{name}/weights", weights), constant(f"{name}/bias", bias)
        side = x.shape[1] // self.stride
        return b.add(code, inputs, activation(name, 1, side, side, len(bias)), table, **fields)


def activation(name: str, *shape: int) -> Tensor:
    return Tensor(name, DType.float32, shape)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front = nn.ModuleDict(
            {
                "stem": Conv(1, 24, 3, stride=2),
                "depthwise1": Conv(24, 24, 3, stride=2),
                "pointwise1": Conv(24, 48, 1),
            }
        )
        self.branch = nn.ModuleDict(
            {"depthwise2": Conv(48, 48, 3), "pointwise2": Conv(48, 48, 1, linear=True)}
        )
        self.back = nn.ModuleDict(
            {"depthwise3": Conv(48, 48, 3), "pointwise3": Conv(48, FEATURES, 1)}
        )
        self.logits = nn.Linear(FEATURES, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.Sequential(*self.front.values())(x.permute(0, 3, 1, 2))
        x = x + nn.Sequential(*self.branch.values())(x)
        return self.logits(nn.Sequential(*self.back.values())(x).mean((2, 3)))

    def export(self) -> Model:
        b, image = Builder(), activation("image", 1, 28, 28, 1)

        def chain(layers: nn.ModuleDict, x: Tensor) -> Tensor:
            for name, layer in layers.items():
                x = layer.export(b, x, name)
            return x

        x = chain(self.front, image)
        x = chain(self.back, b.add("ADD", (x, chain(self.branch, x)), x.like("residual")))
        window = dict.fromkeys(("strideH", "strideW", "filterHeight", "filterWidth"), x.shape[1])
        pooled = activation("pool", 1, 1, 1, FEATURES)
        b.add("AVERAGE_POOL_2D", [x], pooled, "Pool2DOptions", padding=1, **window)
        shape = constant("features/shape", [1, FEATURES], DType.int32)
        x = b.add("RESHAPE", (pooled, shape), activation("features", 1, FEATURES))
        weights = constant("logits/weights", self.logits.weight.detach().numpy())
        inputs = x, weights, constant("logits/bias", self.logits.bias.detach().numpy())
        x = b.add("FULLY_CONNECTED", inputs, activation("logits", 1, 10), "FullyConnectedOptions")
        scores = b.add("SOFTMAX", [x], x.like("scores"), "SoftmaxOptions", beta=1.0)
        graph = Graph((image,), (scores,), tuple(b.operators), "main")
        return Model((graph,), Format.circle, description="Fashion-MNIST demo")


def train(pixels: torch.Tensor, labels: torch.Tensor) -> Network:
    network = Network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    steps = EPOCHS * -(-len(labels) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=steps)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(BATCH):
            loss = nn.functional.cross_entropy(network(pixels[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    folder = parser.parse_args().data
    torch.manual_seed(0)
    torch.set_num_threads(1)
    network = train(*map(torch.from_numpy, images(folder, "train")))
    pixels, labels = images(folder, "t10k")
    with torch.no_grad():
        scores = torch.cat([network(batch) for batch in torch.from_numpy(pixels).split(500)])
    print(f"top-1 on the test set: {np.mean(scores.numpy().argmax(1) == labels):.2%}")
    write_model(network.export(), DEMO / "model.circle")
    np.savez_compressed(DEMO / "samples.npz", image=pixels[:SAMPLES, None], labels=labels[:SAMPLES])


if __name__ == "__main__":
    main()
