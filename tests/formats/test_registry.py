"""A block type and a format that the package knows nothing of, added as another package would add them."""

import json
import sys
from importlib.metadata import EntryPoint
from typing import ClassVar, Literal

import pytest
import torch
import transformers
from safetensors.torch import load_file, save, save_file
from torch.testing import assert_close

import headshear as hs
from headshear.formats.registry import FORMATS

from llama_cpp import gguf_model, save_gguf_model
from support import apply, cli, cli_json, logits, tiny_tokenizer

# The points of a chequered grid: 7 bits for two weights.
POINTS = torch.tensor([[x, y] for x in range(-8, 8) for y in range(-8, 8) if (x + y) % 2 == 0]).float()


class Pairs(hs.BlockType):
    def nearest(self, values, out, root):
        out.copy_(POINTS[torch.cdist(values.flatten(1).T, POINTS).argmin(1)].T.view_as(out))

    def codes_of(self, levels):
        return torch.cdist(levels.reshape(-1, 2), POINTS).argmin(1).view(len(levels), -1).byte()

    def levels_of(self, codes):
        return POINTS[codes.int()].flatten(1)


PAIRS, BYTES = (
    Pairs("PAIRS", 32, 18, tuple(range(-8, 8)), 32, vector=2),
    hs.BlockType("BYTES", 32, 34, tuple(range(-127, 128)), 32),
)
KINDS = {16: PAIRS, 32: BYTES}


class Toy(hs.Format):
    types: ClassVar = (PAIRS, BYTES)

    format: Literal["toy"] = "toy"
    motto: str = "none"

    def container(self, model, tokenizer):
        def file_bytes(model, types):
            tensors = {}
            for name, values in model.named_parameters():
                if (kind := types.get(name)) is None:
                    tensors[name] = torch.empty(values.shape)
                else:
                    tensors[f"{name}/codes"] = torch.empty(
                        len(values), values.shape[1] // kind.vector, dtype=torch.uint8
                    )
                    tensors[f"{name}/scales"] = torch.empty(len(values), values.shape[1] // 32, dtype=torch.half)
            return len(save(tensors))

        return hs.Container(self.format, self.types, file_bytes)

    def write(self, quantized, tokenizer, folder):
        tensors = {name: quantized.unrounded(name) for name, _ in quantized.model.named_parameters()}
        for name, matrix in quantized.matrices.items():
            tensors |= {f"{name}/{part}": values.contiguous() for part, values in matrix.tensors().items()}
            del tensors[name]
        save_file(tensors, folder / "weights.toy")
        (folder / "toy.json").write_text(json.dumps(quantized.model.config.to_dict() | {"motto": self.motto}))
        tokenizer.save_pretrained(folder)
        return [folder / "weights.toy"]

    @classmethod
    def card_text(cls, place, size, is_stock):
        return f"Run `play {place.path(size['file'])}`."

    @classmethod
    def find(cls, origin):
        folder = origin.folder.parent if origin.folder.suffix == ".toy" else origin.folder
        return type(origin)(str(folder)) if (folder / "toy.json").is_file() else None

    @classmethod
    def weight_files(cls, origin):
        return [origin.folder / "weights.toy"]

    @classmethod
    def read_config(cls, origin, ignored=frozenset()):
        return transformers.LlamaConfig.from_json_file(origin.folder / "toy.json")

    @classmethod
    def _matrices(cls, origin):
        tensors = load_file(origin.folder / "weights.toy")
        for name in [key.removesuffix("/codes") for key in tensors if key.endswith("/codes")]:
            codes, scales = tensors.pop(f"{name}/codes"), tensors.pop(f"{name}/scales")
            tensors[name] = hs.QuantizedMatrix(KINDS[codes.shape[1] // scales.shape[1]], codes, scales)
        return tensors

    @classmethod
    def read_model(cls, origin, device="auto"):
        model = transformers.LlamaForCausalLM(cls.read_config(origin)).eval()
        model.load_state_dict(
            {name: one if torch.is_tensor(one) else one.values() for name, one in cls._matrices(origin).items()}
        )
        return model

    @classmethod
    def tensor_types(cls, origin):
        return {name: one.kind.name for name, one in cls._matrices(origin).items() if not torch.is_tensor(one)}


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_format", type(sys)("toy_format"))
    sys.modules["toy_format"].Toy = Toy
    monkeypatch.setitem(vars(FORMATS), "_offered", {"toy": [EntryPoint("toy", "toy_format:Toy", "headshear.formats")]})


@pytest.mark.usefixtures("installed")
def test_a_format_and_a_type_from_outside_are_chosen_written_scored_and_published(tmp_path):
    source, out = save_gguf_model(tmp_path / "source"), tmp_path / "out"
    recipe = {
        "edits": [hs.Quantize(size="95kB")],
        "format": "toy",
        "motto": "play",
        "evaluate": [{"task": "perplexity"}],
    }
    results = hs.run(
        recipe | {"calibration": {"text": "pydoc", "mix_share": 0, "samples": 4}}, source, output=out
    ).results
    assert 90_000 < (out / "weights.toy").stat().st_size <= 95_000
    assert set(results["findings"][0]["types"].values()) == {"PAIRS", "BYTES"}
    assert results["recipe"]["motto"] == json.loads((out / "toy.json").read_text())["motto"] == "play"
    scored = cli_json("eval", out, "--baseline", source, "--tasks", "perplexity")
    assert scored["scores"] == json.loads(json.dumps(results["scores"]))
    assert "Run `play" in (out / "README.md").read_text()
    assert "weights.toy" in cli("publish", out, "me/toy", "--dry-run").stdout


def test_a_vector_type_is_rounded_with_feedback_and_needs_no_entry_point(tmp_path):
    original, plain = gguf_model(), gguf_model()
    model = apply(gguf_model(), hs.Quantize(types="PAIRS"), format=Toy())
    for weight in (weight for weight in plain.parameters() if weight.ndim == 2):
        groups = weight.data.unflatten(1, (-1, 32))
        steps = groups.abs().amax(-1, keepdim=True) / 7
        weight.data = (PAIRS.levels_of(PAIRS.codes_of((groups / steps).flatten(1))).view_as(groups) * steps).flatten(1)
    errors = [
        (logits(one).log_softmax(-1) - logits(original).log_softmax(-1)).square().mean() for one in (model, plain)
    ]
    assert errors[0] < 0.8 * errors[1]
    hs.save(model, tiny_tokenizer(), tmp_path)
    assert_close(logits(Toy.read_model(type("Origin", (), {"folder": tmp_path}))), logits(model))
