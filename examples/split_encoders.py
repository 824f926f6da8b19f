"""Runs a ResNet-18 and a BERT encoder over two workers, and checks them against one process.

    python examples/split_encoders.py [--random]

It needs `transformers`, and downloads the models (140 MB) unless they are to have random weights.
"""

import sys
from typing import Any

import torch
from transformers import BertConfig, BertModel, ResNetConfig, ResNetModel

import plait.torch

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


def check(name: str, model: Any, devices: dict[str, str], **inputs: torch.Tensor) -> None:
    expected = model.eval()(**inputs).last_hidden_state
    fast = plait.torch.function(model, devices)  # It moves the weights, which `model` shares.
    for way, split in (("remote tensors", model), ("a partitioned module", fast)):
        actual = split(**inputs).last_hidden_state.cpu()
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        error = (actual - expected).abs().max()
        print(f"{name} with {way}: as in one process, to within {error:.1g}")


if "--random" in sys.argv:
    widths = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    resnet = ResNetModel(ResNetConfig(layer_type="basic", **widths))
    bert = BertModel(BertConfig(hidden_size=48, intermediate_size=96, num_hidden_layers=4))
else:
    resnet = ResNetModel.from_pretrained("microsoft/resnet-18")
    bert = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

with plait.local_cluster(worker=2), torch.no_grad():
    images = torch.randn(2, 3, 224, 224)
    check("ResNet-18", resnet, {"embedder": FIRST, "encoder.stages.2": SECOND}, pixel_values=images)

    tokens = torch.randint(1000, 20000, (2, 32))
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    devices = {"embeddings": FIRST, "encoder.layer.3": SECOND}
    check("BERT", bert, devices, input_ids=tokens, attention_mask=mask)
