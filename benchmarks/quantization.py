"""Size on disk and perplexity of int8 weights on top of an edit, beside quantisation alone.

python benchmarks/quantization.py EDITED [--original MODEL] [--samples N]. Needs the quantize extra.
"""

import argparse
import tempfile
from pathlib import Path

from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, TorchAoConfig

import headshear as hs

from harness import EVALUATION, MODEL, data, report


def measured(name: str, int8: bool, tokenizer, samples: int) -> dict[str, float]:
    """Of the model as it loads back from the files that are counted."""
    options = {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig())} if int8 else {}
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, **options).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        return {
            "megabytes": sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 1e6,
            "perplexity": hs.perplexity(model, tokenizer, data(EVALUATION[0]), samples=samples, seq_len=1024),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edited", help="A folder that headshear compress wrote. Its code is run.")
    parser.add_argument("--original", default=MODEL)
    parser.add_argument("--samples", type=int, default=4)
    arguments = parser.parse_args()
    tokenizer = hs.load(arguments.original)[1]
    figures = {
        f"{label}{', int8' * int8}": measured(name, int8, tokenizer, arguments.samples)
        for label, name in (("original", arguments.original), ("edited", arguments.edited))
        for int8 in (False, True)
    }
    sizes = [figures[label]["megabytes"] for label in ("edited, int8", "original, int8")]
    report(figures, {"the stack is smaller than quantisation alone": sizes[0] < sizes[1]})


if __name__ == "__main__":
    main()
