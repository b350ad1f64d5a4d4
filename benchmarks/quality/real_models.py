"""Low rank on other real models. Each is judged from its saved files, by stock transformers.

python -m benchmarks.quality.real_models granite-qk|smolvlm FOLDER [--samples N]

Calibration is short, so that the runs fit a small CPU. Whatever FOLDER already holds is used again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import headshear as hs

from benchmarks.harness import CALIBRATION, EVALUATION, data, report

GRANITE, SMOLVLM = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolVLM-256M-Instruct"
LENGTH = 512

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("run", choices=["granite-qk", "smolvlm"])
parser.add_argument("folder", type=Path)
parser.add_argument("--samples", type=int, default=8, help=f"calibration windows of {LENGTH} tokens")
arguments = parser.parse_args()
folder = arguments.folder
folder.mkdir(parents=True, exist_ok=True)


def compressed(name, *edits, **options):
    if not (output := folder / arguments.run).exists():
        calibration = {"text": str(data(CALIBRATION)), "samples": arguments.samples, "seq_len": LENGTH, "sampled": 0}
        recipe = {"version": 1, "model": name, "edits": list(edits), "calibration": calibration, "evaluate": []}
        hs.run(recipe | options, output=output)
    return output


def judged(script, *options):
    command = [sys.executable, Path(__file__).parents[1] / "judges" / script, *options]
    lines = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return [json.loads(line) for line in lines]


def granite_qk():
    output = compressed(GRANITE, {"type": "low_rank", "remove": 0.5})
    [found] = judged("judge.py", output, "--base", GRANITE, "--windows", 4, "--seq-len", LENGTH)
    ours = hs.perplexity(*hs.load(output), text=str(data(EVALUATION[0])), samples=4, seq_len=LENGTH)
    found["our_loss"] = torch.tensor(ours).log().item()
    return found, {"our loss is the model's own": abs(found["our_loss"] - next(iter(found["loss"].values()))) < 1e-3}


def drawings():
    circle, square = Image.new("RGB", (512, 512), "white"), Image.new("RGB", (512, 512), "yellow")
    ImageDraw.Draw(circle).ellipse((106, 106, 406, 406), fill="red")
    ImageDraw.Draw(square).rectangle((136, 136, 376, 376), fill="blue")
    return {"red circle": circle, "blue square": square}


def descriptions(name):
    processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=True, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, trust_remote_code=True, dtype=torch.float32)
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image briefly."}]}]
    prompt, found = processor.apply_chat_template(asked, add_generation_prompt=True), {}
    for label, image in drawings().items():
        inputs = processor(text=prompt, images=[image], do_image_splitting=False, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        found[label] = processor.decode(answer, skip_special_tokens=True).strip()
    return found


def smolvlm():
    output = compressed(SMOLVLM, {"type": "low_rank", "remove": 0.5})
    source = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"]))
    before, after = (load_file(place / "model.safetensors") for place in (source, output))
    towers = [key for key in before if ".vision_model." in key or ".connector." in key]
    files = [path.name for path in source.glob("*.json") if "processor" in path.name or "chat_template" in path.name]
    figures = {"original": descriptions(SMOLVLM), "compressed": descriptions(output), "tower tensors": len(towers)}
    figures["savings"] = json.loads((output / "results.json").read_text())["savings"]
    texts = [
        {"task": "perplexity", "text": str(data(name)), "samples": 4, "seq_len": LENGTH} for name in EVALUATION[:1]
    ]
    figures["scores"] = hs.score(output, texts, baseline=SMOLVLM).values["scores"]
    return figures, {
        "towers are the same": all(
            torch.equal(before[k].view(torch.uint8), after[k].view(torch.uint8)) for k in towers
        ),
        "processor files are the same": all((source / n).read_bytes() == (output / n).read_bytes() for n in files),
        **{label: all(word in said.lower() for word in label.split()) for label, said in figures["compressed"].items()},
    }


report(*{"granite-qk": granite_qk, "smolvlm": smolvlm}[arguments.run]())
