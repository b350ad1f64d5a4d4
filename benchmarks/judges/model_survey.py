"""Tries every causal model type of the installed transformers, and writes the table of benchmarks/README.md.

python -m benchmarks.judges.model_survey RESULTS.json [--types a,b] [--minutes N] [--table]

Admission is asked about each type's default config. Whatever it allows is then done to a tiny random model, and
tested in ways that admission does not use. Types that RESULTS.json holds are passed over, unless --types names them.
"""

import argparse
import copy
import json
import os
import re
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import headshear as hs
from headshear.admission.edits import EDITS, obstacles
from headshear.checkpoints.configs import load_config
from headshear.checkpoints.loading import load_model
from headshear.execution.logits import token_losses
from headshear.models.changes.skeletons import skeleton
from headshear.models.changes.stock_form import make_dense
from headshear.models.describing.tiny_models import tiny_model
from headshear.system.options import Compute

PAGE = Path(__file__).parents[1] / "README.md"
TOKENS = torch.randint(32, 128, (2, 20), generator=torch.Generator().manual_seed(1))
TEXT = [Path(__file__).read_text(encoding="utf-8")]
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# What the default config leaves out, and every real checkpoint gives.
COMPLETIONS = {
    "dots1": _EXPERTS,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16, "position_embedding_type": "rope"},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}},
    "nemotron": {"num_key_value_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "reformer": {"axial_pos_embds": False},
} | {name: {"head_dim": 128} for name in ("glm4_moe", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}


class Wrong(Exception):
    """A result that came without an error, and is not the right one."""


class Untried(Exception):
    """The tiny model cannot tell a right result from a wrong one."""


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model(input_ids=tokens, use_cache=False, **inputs).logits


def gap(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def require(holds, what):
    if not holds:
        raise Wrong(what)


def copied(model):
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def equals_stock(found, model):
    """Under either of transformers' forms of attention: in a deep random model their roundings drift apart."""
    if gap(found, logits(model)) < 1e-4:
        return True
    (eager := copied(model)).set_attn_implementation("eager")
    return gap(found, logits(eager)) < 1e-4


def edited(model, *edits, samples=2, **options):
    characters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    calibration = hs.Calibration(text=TEXT, samples=samples, seq_len=48, sampled=0)
    return hs.apply(copied(model), list(edits), tokenizer=tokenizer, calibration=calibration, **options)


def require_reloads(model):
    if not hasattr(model, "has_towers"):
        with tempfile.TemporaryDirectory() as folder:
            # The layers of a wide tiny model share their values.
            model.save_pretrained(folder, state_dict={key: own.clone() for key, own in model.state_dict().items()})
            config, origin = load_config(folder)
            require(gap(logits(load_model(origin, config, "cpu")), logits(model)) < 1e-4, "reloaded differs")


def try_eval(model):
    own = torch.nn.functional.cross_entropy(logits(model)[:, :-1].mT, TOKENS[:, 1:], reduction="none")
    require(gap(token_losses(model, TOKENS, Compute()), own) < 1e-4, "our loss is not its own")
    changed = torch.cat([TOKENS[:, :10], TOKENS[:, :10]], 1)
    require(gap(logits(model, changed)[:, :10], logits(model)[:, :10]) < 1e-4, "it was scored, and is not causal")


def try_low_rank(model):
    smaller = edited(model, hs.LowRank(remove=0.6))
    require(smaller.num_parameters() < model.num_parameters(), "nothing was removed")
    require(gap(found := logits(smaller), logits(model)) > 1e-5, "nothing changed")
    require_reloads(smaller)
    make_dense(smaller)
    require(type(smaller) is type(model) and gap(logits(smaller), found) < 1e-4, "the stock class differs")


def try_mlp_width(model):
    narrow = edited(model, hs.MlpWidth(width=16))
    require(narrow.num_parameters() < model.num_parameters(), "nothing was removed")
    require(gap(logits(narrow), logits(model)) > 1e-5, "nothing changed")


def quantized(model, bits):
    """Custom code only where it is needed: it also allows factors, which need more text than the model is wide."""
    edit = hs.Quantize(bits=bits, types="W8G32", narrow=False)
    try:
        return edited(model, edit, format="compressed-tensors")
    except hs.InputError as error:
        if "--custom-code" not in str(error):
            raise
    return edited(model, edit, format="compressed-tensors", custom_code=True, samples=48)


def plainly_rounded(model):
    """With each block of 32 weights of the layers' matrices rounded to the nearest of 8 bits."""
    rounded = copy.deepcopy(model)
    for name, weight in rounded.named_parameters():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and re.search(r"\.\d+\.", name):
            steps = (blocks := weight.data.reshape(-1, 32)).abs().amax(1, keepdim=True) / 127
            weight.data = ((blocks / steps).round() * steps).view_as(weight)
    return rounded


def try_quantize(model):
    require(gap(logits(quantized(model, 32.0)), logits(model)) < 1e-4, "moving scales changed the function")
    found = gap(logits(quantized(model, 24.0)), logits(model))
    if 0.1 <= found <= gap(logits(plainly_rounded(model)), logits(model)):
        raise Untried("plain rounding to 8 bits moves this random model further still")
    require(0 < found < 0.1, "8 bits are far from the model, or the same")


def try_rope(model):
    """Gains on the wrong channels would make attention depend on where the text starts."""
    bent, later = edited(model, hs.Rope(band="0-1", angle=0.5, gain=3.0)), {"position_ids": torch.arange(7, 27)[None]}
    require(gap(logits(bent), logits(model)) > 1e-5, "nothing changed")
    if gap(logits(model, **later), logits(model)) < 1e-5:
        require(gap(logits(bent, **later), logits(bent)) < 1e-4, "it is no longer relative")
    back = edited(bent, hs.Rope(band="0-1", angle=2.0, gain=1 / 3))
    require(gap(logits(back), logits(model)) < 1e-4, "the opposite edit does not undo it")


def try_top_n(model):
    require(equals_stock(logits(edited(model, hs.TopN(n=20))), model), "keeping every key changed it")
    one = edited(model, hs.TopN(n=1))
    require(gap(logits(one), logits(model)) > 1e-5, "nothing changed")
    require(gap(logits(one, TOKENS[:, :10]), logits(one)[:, :10]) < 1e-4, "the future reaches the past")


def try_window(model):
    whole = edited(model, hs.Window(size=20, sinks=0))
    require(gap(logits(whole), logits(model)) < 1e-4, "a window of the whole text changed it")
    short = edited(model, hs.Window(size=2, sinks=0))
    require(gap(logits(short, TOKENS[:, :2]), logits(model, TOKENS[:, :2])) < 1e-4, "its first tokens changed")
    require(gap(logits(short), logits(model)) > 1e-5, "nothing changed")


def outcome(trial, model):
    try:
        trial(model)
    except Wrong as error:
        return f"wrong: {error}"
    except Untried as error:
        return f"untried: {error}"
    except hs.InputError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"failed: {type(error).__name__}: {error}"[:300]
    return "yes"


def sensitive_model(config):
    """With smaller embeddings the layers count for more, and a tied output layer is not sure of every token."""
    model = tiny_model(config)
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False)):
            # A tiny model's other towers are as large as the real ones, and text never reaches them.
            if 0 in old.stride():
                setattr(module, key, torch.nn.Parameter(torch.zeros([1] * old.ndim)))
                model.has_towers = True
    for _ in range(4):
        for table in (module for module in model.modules() if isinstance(module, torch.nn.Embedding)):
            table.weight = torch.nn.Parameter(table.weight * 0.1)
        model.tie_weights()
        if logits(model).softmax(-1).amax(-1).mean() < 0.5:
            break
    return model


def surveyed(name):
    try:
        config = transformers.AutoConfig.for_model(name, **COMPLETIONS.get(name, {}))
        # Encoders and encoder-decoders have a causal form, which their configs must ask for.
        if getattr(config, "is_decoder", None) is False or config.is_encoder_decoder:
            changes = COMPLETIONS.get(name, {}) | {"is_decoder": True, "is_encoder_decoder": False}
            config = transformers.AutoConfig.for_model(name, **changes)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            whole = skeleton(load_config(folder)[0])
    except Exception as error:
        return dict.fromkeys(("eval", *EDITS), f"untried: {' '.join(str(error).split())[:200]}")
    reasons, profile = obstacles(whole), whole.headshear_profile
    found = {edit: f"refused: {reason}" for edit, reason in reasons.items() if reason}
    if profile.tiny_config is None:
        return {"eval": f"untried: {profile.obstacle}"} | found
    model = sensitive_model(profile.tiny_config)
    return {use: found.get(use) or outcome(globals()[f"try_{use}"], model) for use in ("eval", *EDITS)}


def table(results):
    uses, groups = ("eval", *EDITS), defaultdict(list)
    for name, found in results.items():
        groups[tuple("yes" if found[use] == "yes" else "" for use in uses)].append(name)
    counts = [str(sum(found[use] == "yes" for found in results.values())) for use in uses]
    rows = [["Types", *(f"`{use}`" for use in uses)], ["---"] * (len(uses) + 1)]
    rows.append([f"**All {len(results)} of transformers {transformers.__version__}**", *(f"**{n}**" for n in counts)])
    rows += [
        [", ".join(groups[marks]), *marks] for marks in sorted(groups, key=lambda m: (m.count(""), -len(groups[m])))
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--types", type=lambda names: names.split(","))
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--table", action="store_true", help="write the table into benchmarks/README.md")
    arguments, start = parser.parse_args(), time.monotonic()
    warnings.simplefilter("ignore")
    os.environ["HEADSHEAR_CACHE"] = (cache := tempfile.TemporaryDirectory()).name
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for name in arguments.types or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]:
        if time.monotonic() - start > 60 * arguments.minutes:
            sys.exit(f"Stopped after {len(results)} types. Run it again for the rest.")
        results[name] = surveyed(name)
        arguments.results.write_text(json.dumps(results, indent=1, sort_keys=True))
        print(name, *(f"{use}:{found.partition(':')[0]}" for use, found in results[name].items()), flush=True)
    cache.cleanup()
    if arguments.table:
        old = re.compile(r"\| Types \| `eval`.*\n(\|.*\n)*")
        PAGE.write_text(old.sub(table(dict(sorted(results.items()))) + "\n", PAGE.read_text()))
    faults = {
        name: own for name, found in results.items() for own in found.values() if own.startswith(("wrong", "failed"))
    }
    sys.exit(f"Admitted, and then wrong or failed: {json.dumps(faults, indent=1)}" if faults else 0)


if __name__ == "__main__":
    main()
