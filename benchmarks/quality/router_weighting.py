"""Whether it helps to weight an expert's tokens by the router, on some experts of granite-3.1-1b-a400m.

python -m benchmarks.quality.router_weighting

Each matrix is rounded to Q3_K under several Hessians. An error D then costs the sum of (gᵀ D x)² over held-out tokens.
"""

from collections import Counter

import torch
from torch.nn.functional import linear

import headshear as hs
from headshear.calibration.calibrator import Calibrator
from headshear.calibration.collecting import cached_hessians
from headshear.calibration.sequences import Sequences
from headshear.compress.quantize.batches import TRIES
from headshear.compress.quantize.block_types import stacked
from headshear.compress.quantize.rounding import round_matrices
from headshear.compress.quantize.shrinkage import Factor
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.models.experts import all_experts
from headshear.system import Compute

from benchmarks.harness import CALIBRATION, data, report

KIND = next(kind for kind in GGUF_TYPES if kind.name == "Q3_K")
# From a token's share of the router, the norm of its gradient (which includes that share) and that of its input.
WEIGHTS = {
    "alike": lambda share, gradient, size: torch.ones_like(share),
    "router": lambda share, gradient, size: share,
    "router squared": lambda share, gradient, size: share.square(),
    "gradient without the router": lambda share, gradient, size: gradient / share / size,
    "gradient with the router (ours)": lambda share, gradient, size: gradient / size,
}


def costs(weight, inputs, gradients, share, held):
    found = {}
    for label, weigh in WEIGHTS.items():
        rows = (inputs * weigh(share, gradients.norm(dim=1), inputs.norm(dim=1)).sqrt()[:, None])[~held][None]
        root = Factor(rows.mT @ rows, rows[:, :0], rows[:, :0]).root([KIND.group])
        error = KIND.dequantize(stacked([round_matrices(weight[None], KIND, root, None, TRIES)])) - weight
        found[label] = float((linear(inputs[held], error) * gradients[held]).sum(1).square().sum())
    return found


model, tokenizer = hs.load("ibm-granite/granite-3.1-1b-a400m-instruct")
text = hs.Calibration(text=str(data(CALIBRATION)), samples=16, seq_len=1024)
sequences = Sequences(Calibrator(text, tokenizer, Compute()).windows(model), Compute())
sites = {f"{own.layer.index}.{own.path}": own for own in all_experts(model)[1::4]}
measured, totals = cached_hessians(model, sequences, list(sites), holds_out=True), Counter()
for site, experts in sites.items():
    names = "states", "gradients", "chosen", "shares", "held"
    states, gradients, chosen, shares, held = (measured[f"{site}.{name}"][:, 1:].flatten(0, 1) for name in names)
    apart = experts.apart()
    for expert in range(0, experts.count, 4):
        tokens, places = torch.where(chosen == expert)
        if held[tokens, 0].all():
            continue
        first, second = (side[expert].weight.detach().float() for side in (apart.first, apart.second))
        inputs, share = states[tokens].float(), shares[tokens, places]
        at_output, raw = gradients[tokens] * share[:, None], linear(inputs, first).requires_grad_()
        neurons = apart.activate(raw)
        (at_raw,) = torch.autograd.grad(neurons, raw, at_output @ second)
        for matrix in ((first, inputs, at_raw), (second, neurons.detach(), at_output)):
            totals.update(costs(*matrix, share, held[tokens, 0]))
ratios = {label: total / totals["alike"] for label, total in totals.items()}
report(ratios, {"ours beats counting tokens alike": ratios["gradient with the router (ours)"] < 1})
