"""Quantises a tiny model of every causal type that both transformers and the converter know, and runs it in llama.cpp.

python -m benchmarks.judges.gguf_survey LLAMA_CPP_CHECKOUT RESULTS.json [--types a,b]

llama.cpp's programs, of the same version, must be on the PATH. Types that RESULTS.json holds are passed over.
A type is right if the run passes its own check, and llama.cpp's logits for another text are the original model's.
"""

import argparse
import copy
import json
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headshear as hs
from headshear.formats.gguf.converter import find_script
from headshear.runtime.families import default_attention, stock_class, stock_config

from benchmarks.judges.tiny_configs import AS_PUBLISHED, tiny_values

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from converting import quick_converter
from llama_cpp import llama_logits
from support import tiny_tokenizer

# Of the logits' spread. Rounding to 8 bits stays within it, and a part in the wrong place does not.
LIMIT = 0.02


def known_types(script):
    named = set(re.findall(r'"(\w+)": *"', (script.parent / "conversion/__init__.py").read_text()))
    return [name for name in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3") if stock_class(name).__name__ in named]


def random_model(name):
    """Every matrix keeps the size of what passes through it, so that each part of a layer counts."""
    config = stock_config(name)(**tiny_values(name))
    torch.manual_seed(0)
    with torch.device("meta"):
        size = stock_class(name)._from_config(copy.deepcopy(config)).num_parameters()
    if size > 10**8:
        raise ValueError(f"it has {size:,} parameters")
    model = stock_class(name)._from_config(config, attn_implementation=default_attention(config)).eval()
    for own, values in model.named_parameters():
        if values.ndim == 1:
            values.data += 0.1 * torch.randn_like(values)
        elif "A_log" not in own:
            values.data = torch.randn_like(values) * 0.6 * max(values.shape[-1], 16) ** -0.5
    # Or the layers would amplify rounding until it hides a fault.
    table = model.get_input_embeddings()
    table.weight.data /= table(torch.arange(5, 15)).std()
    model(torch.arange(5, 15)[None])
    return model


def gap(found, wanted):
    found, wanted = (side[0] - side[0].mean(-1, keepdim=True) for side in (found, wanted))
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).quantile(0.75))


def gap_in_llama_cpp(budget, script, folder):
    calibration = {"text": "pydoc", "samples": 4, "seq_len": 64, "sampled": 0, "mix_share": 0.0}
    recipe = {"edits": [{"type": "quantize"} | budget], "calibration": calibration, "converter": script}
    result = hs.run(recipe, folder / "model", output=folder / "out", overwrite=True, no_eval=True)
    tokens, theirs = llama_logits(folder / "out" / result.results["sizes"][0]["file"])
    return gap(theirs, hs.load(folder / "model")[0](tokens).logits[..., : theirs.shape[-1]])


def surveyed(name, script, folder):
    try:
        random_model(name).save_pretrained(folder / "model")
    except Exception as error:
        return f"untried: no tiny model was made ({' '.join(str(error).split())[:200]})"
    values = json.loads((config := folder / "model/config.json").read_text())
    dropped = {key for key, value in AS_PUBLISHED.get(name, {}).items() if value is None}
    config.write_text(json.dumps({k: v for k, v in (values | AS_PUBLISHED.get(name, {})).items() if k not in dropped}))
    tiny_tokenizer().save_pretrained(folder / "model")
    try:
        rounded = gap_in_llama_cpp({"types": "Q8_0"}, script, folder)
        # Some models amplify rounding. Without any, only a fault can leave a gap.
        plain = gap_in_llama_cpp({"bits": 32}, script, folder) if rounded >= LIMIT else 0.0
    except hs.HeadshearError as error:
        return f"{'refused' if isinstance(error, hs.InputError) else 'caught'}: {error}"
    is_right = plain < LIMIT
    return f"{'right' if is_right else 'WRONG'}: {rounded:.3f}" + f", and {plain:.3f} unrounded" * bool(plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout")
    parser.add_argument("results", type=Path)
    parser.add_argument("--types", type=lambda names: names.split(","))
    arguments = parser.parse_args()
    script = find_script(arguments.checkout)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    with quick_converter(script), torch.no_grad():
        for name in arguments.types or [name for name in known_types(script) if name not in results]:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["HEADSHEAR_CACHE"] = folder
                try:
                    results[name] = surveyed(name, script, Path(folder))
                except Exception as error:
                    results[name] = f"CRASHED: {type(error).__name__}: {error}"[:400]
            arguments.results.write_text(json.dumps(results, indent=1, sort_keys=True))
            print(name, results[name], flush=True)
    counts = Counter(found.partition(":")[0] for found in results.values())
    print(dict(counts))
    sys.exit(counts["right"] < 60 or counts["WRONG"] + counts["CRASHED"] > 0)


if __name__ == "__main__":
    main()
