"""Write distilgpt2 as a float model from ids to logits, with two tokenizers: FOLDER.

It needs torch, litert-torch and transformers, which are no dependency of the project.
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import GPT2LMHeadModel

NAMES = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT2LMHeadModel.from_pretrained(
            NAMES["distilgpt2"], attn_implementation="eager"
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits


def main(folder: Path) -> None:
    import litert_torch

    for short, name in NAMES.items():
        shutil.copyfile(hf_hub_download(name, "tokenizer.json"), folder / f"{short}.json")
    ids = torch.zeros(1, 128, dtype=torch.int32)
    litert_torch.convert(Logits().eval(), (ids,)).export(str(folder / "distilgpt2.tflite"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
