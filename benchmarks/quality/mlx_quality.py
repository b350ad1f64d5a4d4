"""Our MLX folders of SmolLM2-135M against mlx_lm.convert's, which round plainly, at the same sizes.

python -m benchmarks.quality.mlx_quality FOLDER

mlx-lm itself dequantises both sides. The KL is over all positions of the first 4 sequences of wiki.test.raw.
"""

import argparse
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from transformers import AutoTokenizer

import headshear as hs

from benchmarks.harness import CALIBRATION, EVALUATION, MODEL, data, report, stock_float32

PEERS = {"3-bit": {"q_bits": 3}, "4-bit": {"q_bits": 4}, "mixed_4_6": {"quant_predicate": "mixed_4_6"}}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
torch.set_grad_enabled(False)


def size(path):
    return sum(file.stat().st_size for file in path.glob("*.safetensors"))


def divergence(path):
    (theirs := mlx_lm.utils.load_model(path)[0]).set_dtype(mx.float32)
    weights = tree_flatten(mlx_lm.utils.dequantize_model(theirs).parameters())
    (model := stock_float32()).load_state_dict(
        {name: torch.tensor(np.array(own)) for name, own in weights}, strict=False
    )
    found = (model(window[None]).logits[0].log_softmax(-1) for window in windows)
    return float(np.mean([(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(expected, found, strict=True)]))


for name, options in PEERS.items():
    if not (folder / name).exists():
        mlx_lm.convert(snapshot_download(MODEL), str(folder / name), quantize=True, q_group_size=64, **options)
if not (folder / "headshear").exists():
    edit = {"type": "quantize", "size": [f"{size(folder / name)}B" for name in PEERS]}
    recipe = {"calibration": {"text": data(CALIBRATION), "samples": 32, "mix_share": 0.0}, "format": "mlx"}
    with torch.enable_grad():
        hs.run(recipe | {"edits": [edit]}, MODEL, output=folder / "headshear", no_eval=True)
text = data(EVALUATION[0]).read_text(encoding="utf-8")[:50_000]
windows = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text, add_special_tokens=False)[:4096]).view(4, -1)
original = stock_float32()
expected, figures = [original(window[None]).logits[0].log_softmax(-1) for window in windows], {}
for name, ours in zip(PEERS, sorted((folder / "headshear").glob("*bpw"), key=size), strict=True):
    sides = {"mlx_lm.convert": folder / name, "headshear": ours}
    figures[name] = {side: {"megabytes": size(path) / 1e6, "kl": divergence(path)} for side, path in sides.items()}
report(figures, {name: row["headshear"]["kl"] <= 0.25 * row["mlx_lm.convert"]["kl"] for name, row in figures.items()})
