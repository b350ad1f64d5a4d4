#!/usr/bin/env python3
"""Measure a saved checkpoint against its original, using stock transformers alone.

python -m benchmarks.judges.judge EDITED [--base MODEL] [--text FILE ...]

Prints one JSON object: parameters and bytes read from the safetensors files, and each text's
perplexity as a multiple of the original's. The protocol is the one in benchmarks/README.md.
"""

import argparse
import hashlib
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

DATA = Path(os.environ.get("HEADSHEAR_TEST_DATA", "."))
TEXTS = [DATA / "wikitext2/wiki.test.raw", DATA / "c4/c4_sample.jsonl"]


def stored_size(model: str) -> tuple[int, int]:
    """Floating-point values and bytes in the model's safetensors files."""
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns="*.safetensors")
    files = sorted(Path(folder).glob("*.safetensors"))
    if not files:
        sys.exit(f"{model} holds no safetensors file")
    values = 0
    for file in files:
        with safe_open(file, "pt") as tensors:
            slices = [tensors.get_slice(name) for name in list(tensors.keys())]
            values += sum(math.prod(s.get_shape()) for s in slices if s.get_dtype().startswith(("F", "BF")))
    return values, sum(file.stat().st_size for file in files)


def first_windows(tokenizer, file: Path, count: int, length: int) -> torch.Tensor:
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".jsonl":
        text = "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line)
    ids = tokenizer(text[: count * length * 12], add_special_tokens=False, verbose=False).input_ids
    if len(ids) < count * length:
        sys.exit(f"{file} has {len(ids)} tokens; {count * length} are needed")
    return torch.tensor(ids[: count * length]).view(count, length)


@torch.no_grad()
def mean_losses(name: str, texts: dict[str, torch.Tensor]) -> dict[str, float]:
    model, info = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=True, output_loading_info=True
    )
    if info["missing_keys"] or info["unexpected_keys"]:
        sys.exit(f"{name} did not load whole: {info}")
    return {
        text: sum(model(w[None], labels=w[None], use_cache=False).loss.item() for w in windows) / len(windows)
        for text, windows in texts.items()
    }


def base_losses(name: str, texts: dict[str, torch.Tensor]) -> dict[str, float]:
    """The original's losses. Those of a Hub model are measured once for each set of tokens."""
    if Path(name).is_dir():
        return mean_losses(name, texts)
    key = json.dumps([name, {text: windows.tolist() for text, windows in texts.items()}])
    file = Path(tempfile.gettempdir(), f"judge-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json")
    if not file.exists():
        file.write_text(json.dumps(mean_losses(name, texts)))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edited")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, nargs="+", default=TEXTS)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--seq-len", type=int, default=1024)
    args = parser.parse_args()
    sys.modules["headshear"] = None  # The checkpoint has to load without the toolkit.

    tokenizer = AutoTokenizer.from_pretrained(args.base)
    texts = {file.name: first_windows(tokenizer, file, args.windows, args.seq_len) for file in args.text}
    before, after = base_losses(args.base, texts), mean_losses(args.edited, texts)
    (base_values, base_bytes), (values, size) = stored_size(args.base), stored_size(args.edited)
    print(
        json.dumps(
            {
                "parameters_removed": base_values - values,
                "share_of_model_removed": round(1 - values / base_values, 5),
                "share_of_bytes_removed": round(1 - size / base_bytes, 5),
                "base_loss": {text: round(loss, 5) for text, loss in before.items()},
                "loss": {text: round(loss, 5) for text, loss in after.items()},
                "perplexity_ratio": {text: round(math.exp(after[text] - before[text]), 4) for text in texts},
            }
        )
    )


if __name__ == "__main__":
    main()
