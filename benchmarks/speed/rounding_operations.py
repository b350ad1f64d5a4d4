"""The tensor operations that pricing and rounding Qwen3-30B-A3B take on a CPU, which batches least.

python -m benchmarks.speed.rounding_operations

They are counted on one layer of its config, with random weights, a short vocabulary, and one batch of experts and then
two. The rest is multiplication. Every matrix is rounded to the type that takes the most operations.
"""

import os
import tempfile

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from headshear.calibration.collecting import cached_hessians
from headshear.calibration.sequences import Sequences
from headshear.calibration.sites import EMBEDDINGS
from headshear.compress.quantize.batches import _CPU_OWN_ROWS, matrices_at_once
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.storage import Storage
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.system import Compute
from headshear.system.devices import HOST

from benchmarks.harness import data, report

MOST, VOCABULARY = 60e6, 512
real = AutoConfig.from_pretrained(data("configs/Qwen3-30B-A3B"))
hidden, width = real.hidden_size, real.moe_intermediate_size
storage = Storage(Container("gguf", GGUF_TYPES, lambda *_: 0), None)
[COSTLIEST] = (kind for kind in GGUF_TYPES if kind.name == "IQ4_XS")


class Counter(TorchDispatchMode):
    """Views count too, though they launch nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def counted(work):
    with Counter() as counter:
        result = work()
    return result, counter.count


def operations(experts):
    """Of estimating, of rounding the layer, and of rounding one piece of each embedding."""
    small = {"num_hidden_layers": 1, "num_experts": experts, "num_experts_per_tok": 2, "vocab_size": VOCABULARY}
    config = AutoConfig.from_pretrained(data("configs/Qwen3-30B-A3B"), **small, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    sequences = Sequences(torch.randint(VOCABULARY, (4, 32)), Compute())
    matrices = [matrix for (matrix,) in storage.groups(model)]
    cached_hessians(model, sequences, list({matrix.site for matrix in matrices}), holds_out=True)
    quantizer, estimating = counted(lambda: Quantizer(model, sequences, storage))
    layer, tables = ({m.name: COSTLIEST for m in matrices if (m.site == EMBEDDINGS) == side} for side in (False, True))
    return torch.tensor([estimating, *(counted(lambda own=own: quantizer.rounded(own))[1] for own in (layer, tables))])


with tempfile.TemporaryDirectory() as os.environ["HEADSHEAR_CACHE"]:
    step = min(matrices_at_once(shape, HOST) for shape in ((2 * width, hidden), (hidden, width)))
    one, two = operations(step), operations(2 * step)
estimating, layers, _ = ((one + (two - one) * (-(-real.num_experts // step) - 1)) * real.num_hidden_layers).tolist()
rounding = layers + int(one[2]) * (2 + real.vocab_size // _CPU_OWN_ROWS)
figures = {"experts_at_once": step, "estimating": estimating, "rounding": rounding}
report(figures, {"at most 60 million in all": estimating + rounding <= MOST})
