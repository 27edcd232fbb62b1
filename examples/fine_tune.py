"""Fine-tune a pretrained model on photos with TRADES. It writes to the current folder.

Usage: python fine_tune.py [MODEL [PHOTOS]]. It needs timm, or transformers for such a model.
With no folder of photos, it cuts some from the two that ship with scikit-learn.
"""

import random
import sys
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import unswayed as us


def sample_photos(folder):
    chance = random.Random(0)
    for name in ("china", "flower"):
        (folder / name).mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for number in range(40):
            left, top, side = (
                chance.randrange(400),
                chance.randrange(200),
                chance.randrange(99, 220),
            )
            photo.crop((left, top, left + side, top + side)).save(folder / name / f"{number}.jpg")
    return folder


model = sys.argv[1] if len(sys.argv) > 1 else "timm/resnet18.a1_in1k"
photos = sys.argv[2] if len(sys.argv) > 2 else sample_photos(Path("photos"))
options = {"image_size": 64, "epsilon": "2/255", "epochs": 10, "batch_size": 8}
options |= {"lr": 2e-3, "steps": 3, "search_start": "uniform"}
result = us.run("train", data=photos, model=model, attack="quick", **options)
print(f"{result['accuracy']:.1%} clean, {result['robust_accuracy']:.1%} under a quick attack")

us.export(result["out"], "model.pt2")
plain = torch.export.load("model.pt2").module()  # This line needs PyTorch alone.
images = torch.rand(3, 3, 64, 64)
print(
    "Largest difference after export:",
    (plain(images) - us.load(result["out"])(images)).abs().max().item(),
)
