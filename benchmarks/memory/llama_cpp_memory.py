"""What `--memory` counts, against llama.cpp's own report of its buffers: never less, and at most 5% more.

python -m benchmarks.memory.llama_cpp_memory

The files have the shapes of real models and no values. llama.cpp must know granite_swa.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from headshear.checkpoints.configs import load_config
from headshear.checkpoints.tokenizer_files import load_tokenizer
from headshear.compress.quantize.storage import Storage
from headshear.formats.gguf import files
from headshear.formats.gguf.format import Gguf
from headshear.formats.gguf.tensors import EMBEDDING, OUTPUT
from headshear.models import Plan, outlined, skeleton
from headshear.models.changes.plans import Sliding

from benchmarks.harness import MODEL, data, report


def reported_bytes(path, context, bits):
    command = [
        "llama-completion",
        "-m",
        path,
        "-c",
        context,
        "-n",
        1,
        "-p",
        "a",
        "-no-cnv",
        "--no-warmup",
        "--no-repack",
    ]
    command += ["-fa", "on", "-fit", "off", "-v", *["-ctk", "q8_0", "-ctv", "q8_0"] * (bits == 8)]
    # llama.cpp sometimes exits before it has printed its last lines.
    runs = (subprocess.run([*map(str, command)], capture_output=True, text=True, check=True) for _ in range(20))
    said = next(done.stderr for done in runs if "compute buffer size =" in done.stderr)
    return sum(map(float, re.findall(r" buffer size = +([\d.]+) MiB", said))) * 2**20


def of_config(name, **changes):
    config = load_config(data(f"configs/{name}"))[0]
    config.update(changes)
    return skeleton(config)


config, origin = load_config(MODEL)
tokenizer, small = load_tokenizer(origin, config), skeleton(config)
MODELS = {
    "dense: Llama-3.2-1B": of_config("Llama-3.2-1B-Instruct"),
    "windowed: SmolLM2-135M": outlined(small, Plan(sliding=Sliding(1536, tuple(range(10, 30))))),
    "experts: 3 layers of Qwen3-30B-A3B": of_config("Qwen3-30B-A3B", num_hidden_layers=3),
}
figures, targets = {}, {}
with tempfile.TemporaryDirectory() as folder:
    for name, model in MODELS.items():
        model.tie_weights()
        container = Gguf().container(model, tokenizer)
        types = Storage(container, ["Q4_0"]).smallest_types(model)
        fields, entries = container.header(model, types)
        files.write_file(path := Path(folder, "zeros.gguf"), fields, entries, None)
        # An embedding that is not also the output layer stays on the host, which a CPU's report does not tell apart.
        sizes = {entry.name: entry.bytes for entry in entries}
        on_host = sizes[EMBEDDING] * (OUTPUT in sizes)
        for context, bits in ((4096, 16), (16384, 16), (16384, 8)):
            ours, theirs = (
                sum(container.memory(model, types, context, bits).values()),
                reported_bytes(path, context, bits),
            )
            ratio = figures[case := f"{name}, {context} tokens, {bits} bits"] = round(ours / (theirs - on_host), 4)
            targets[case] = 1 <= ratio <= 1.05
report(figures, targets)
