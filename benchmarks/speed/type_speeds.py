"""How long llama.cpp takes to decode a weight of each type, on one thread. DECODING_SECONDS holds the result.

python -m benchmarks.speed.type_speeds

Use a build that was compiled for this machine. Each file holds 180 million weights of one type, all zero.
"""

import json
import tempfile
from pathlib import Path

import transformers

from headshear.formats.gguf import files
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.formats.gguf.table import TableLayout
from headshear.models.changes.skeletons import skeleton

from benchmarks.harness import llama, report

shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
model = skeleton(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=3, **shape))
matrices = {name: own.numel() for name, own in model.named_parameters() if name.endswith("proj.weight")}
picoseconds = {}
with tempfile.TemporaryDirectory() as folder:
    for kind in (None, *GGUF_TYPES):
        fields, entries = TableLayout().labelled(model, dict.fromkeys(matrices, kind) if kind else {})
        files.write_file(
            path := Path(folder, "zeros.gguf"), fields | files.typed({"tokenizer.ggml.model": "none"}), entries, None
        )
        speeds = json.loads(llama("llama-bench", "-m", path, "-p", 0, "-n", 8, "-r", 5, "-o", "json"))[0]["samples_ts"]
        picoseconds[kind.name if kind else "F16"] = round(1e12 / max(speeds) / sum(matrices.values()), 1)
report({"picoseconds_a_weight": picoseconds}, {})
