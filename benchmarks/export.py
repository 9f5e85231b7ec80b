"""Fetches and converts the public models of the benchmarks, with samples for each.

Run this file by its path, in an environment with torch, litert-torch, tico and transformers, which
are no dependency of the project. Each NAME gets NAME_calibration.npz and NAME_test.npz beside it.
Text comes from Python's reference manual. Photos are yours: the first hundred of a folder, in the
order of their paths, calibrate, and the next hundred test.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

COUNT = 100
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# By name: the side of the input, and the value of black. White is 1.
MEDIAPIPE = {
    "face_landmark": (192, 0),
    "hand_landmark_lite": (224, 0),
    "palm_detection_lite": (192, 0),
    "iris_landmark": (64, 0),
    "hand_recrop": (256, 0),
    "face_detection_full_range_sparse": (192, -1),
}


class Wrapped(nn.Module):
    """A model whose inputs and outputs `call` turns into plain tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """The network under the names of timm's weights. timm itself would need torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for number, width in enumerate((64, 128, 256, 512), 1):
            blocks = Block(max(width // 2, 64), width), Block(width, width)
            self.add_module(f"layer{number}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pixels(folder: Path | None, side: int) -> np.ndarray:
    """Return [sample, 1, side, side, 3], from 0 to 1."""
    paths = sorted(folder.rglob("*.jpg"))[: 2 * COUNT] if folder else []
    if len(paths) <= COUNT:
        sys.exit(f"This model needs a folder with more than {COUNT} .jpg photos.")
    size, smooth = (side, side), Image.Resampling.BILINEAR
    images = [Image.open(path).convert("RGB").resize(size, smooth) for path in paths]
    return np.float32(images)[:, None] / 255


def tokens(name: str, length: int, divider: str) -> list[np.ndarray]:
    """The ids and the attention masks of pieces of the manual, padded or cut to one length."""
    pieces = (" ".join(x.split()) for x in re.split(divider, "\n\n".join(topics.values())))
    texts = sorted({x for x in pieces if re.match(r"[A-Z][\w ,]{30}", x)})
    chosen = np.random.default_rng(0).choice(texts, 2 * COUNT, replace=False).tolist()
    coded = transformers.AutoTokenizer.from_pretrained(name)(
        chosen, padding="max_length", truncation=True, max_length=length
    )
    return [np.int32(coded[key])[:, None] for key in ("input_ids", "attention_mask")]


def save_samples(path: Path, arrays: list[np.ndarray]) -> None:
    for split, part in (("calibration", slice(COUNT)), ("test", slice(COUNT, None))):
        named = {f"input_{i}": values[part] for i, values in enumerate(arrays)}
        np.savez(path.with_name(f"{path.stem}_{split}.npz"), **named)


def convert(model: nn.Module, arrays: list[np.ndarray], path: Path) -> None:
    import litert_torch

    example = tuple(torch.from_numpy(values[0]) for values in arrays)
    litert_torch.convert(model.eval(), example).export(str(path))
    save_samples(path, arrays)


def resnet50(given: argparse.Namespace) -> None:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    wrapped = Wrapped(model, lambda m, x: m(x.permute(0, 3, 1, 2)).logits)
    convert(wrapped, [(pixels(given.photos, 224) - MEAN) / STD], given.folder / "resnet50.tflite")


def resnet18(given: argparse.Namespace) -> None:
    import tico

    model, path = ResNet18().eval(), given.folder / "resnet18.circle"
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    images = ((pixels(given.photos, 128) - MEAN) / STD).transpose(0, 1, 4, 2, 3).copy()
    tico.convert(model, (torch.from_numpy(images[0]),)).save(str(path))
    save_samples(path, [images])


def distilbert(given: argparse.Namespace) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(name, attn_implementation="eager")
    wrapped = Wrapped(model, lambda m, ids, mask: m(ids, mask).logits)
    convert(wrapped, tokens(name, 128, r"\n\n"), given.folder / "distilbert.tflite")


def minilm(given: argparse.Namespace) -> None:
    def embed(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        weights = mask[..., None].float()
        return (model(ids, mask).last_hidden_state * weights).sum(1) / weights.sum(1)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    sentences = tokens(name, 64, r"\n\n|(?<=\.)\s")
    convert(Wrapped(model, embed), sentences, given.folder / "minilm.tflite")


def distilgpt2(given: argparse.Namespace) -> None:
    """Also fetches the tokenizers of the two language models."""
    import litert_torch

    name = "distilbert/distilgpt2"
    for short, full in (("distilgpt2", name), ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")):
        shutil.copyfile(hf_hub_download(full, "tokenizer.json"), given.folder / f"{short}.json")
    model = transformers.GPT2LMHeadModel.from_pretrained(name, attn_implementation="eager")
    wrapped = Wrapped(model, lambda m, ids: m(ids, use_cache=False).logits).eval()
    converted = litert_torch.convert(wrapped, (torch.zeros(1, 128, dtype=torch.int32),))
    converted.export(str(given.folder / "distilgpt2.tflite"))


def mediapipe(given: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pip = sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "-d", scratch
        subprocess.run([*pip, "mediapipe==0.10.14"], check=True)
        with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
            members = {Path(member).name: member for member in wheel.namelist()}
            for name, (side, black) in MEDIAPIPE.items():
                path = given.folder / f"{name}.tflite"
                path.write_bytes(wheel.read(members[path.name]))
                save_samples(path, [black + (1 - black) * pixels(given.people, side)])


if __name__ == "__main__":
    jobs = {f.__name__: f for f in (resnet50, resnet18, distilbert, minilm, distilgpt2, mediapipe)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(jobs), default=list(jobs))
    parser.add_argument("--photos", type=Path, help="photos of objects, for the ResNets")
    parser.add_argument("--people", type=Path, help="photos of people, for MediaPipe's models")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for job in arguments.only:
        jobs[job](arguments)
