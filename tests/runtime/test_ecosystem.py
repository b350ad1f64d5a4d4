"""An edited model under peft, Trainer and pipeline, as docs/publishing.md shows them."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close

import headshear as hs

from support import apply, logits, tiny_model, tiny_tokenizer, tokens

EDITS = [
    hs.LowRank(targets="attention", remove=0.4),
    hs.Rope(band="high", angle=0.5, gain=1.5, layers=1),
    hs.TopN(n=8, renormalize=True),
]


@pytest.fixture(scope="module", params=["llama", "gpt_neox"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param) / "edited"
    apply(tiny_model(request.param), *EDITS).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def loss(model):
    return model.eval()(tokens(), labels=tokens()).loss.item()


def train(model, output, steps, **options):
    arguments = transformers.TrainingArguments(
        output,
        max_steps=steps,
        learning_rate=3e-3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tiny_tokenizer()).train()


def test_lora_trains_saves_reloads_and_merges(folder, tmp_path):
    model, tokenizer = hs.load(folder, device="cpu")
    before, size = loss(model), model.num_parameters()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"))
    train(model, tmp_path / "run", 3, save_strategy="no")
    assert loss(model) < before - 0.05
    learned = {name: values.any() for name, values in model.named_parameters() if "lora_B" in name}
    assert all(learned.values())
    assert any("qk_proj" in name for name in learned)

    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(hs.load(folder, device="cpu")[0], tmp_path / "adapter")
    assert torch.equal(logits(reloaded), logits(model))

    hs.save(reloaded.merge_and_unload(), tokenizer, tmp_path / "merged")
    merged = hs.load(tmp_path / "merged", device="cpu")[0]
    assert merged.num_parameters() == size
    assert_close(logits(merged), logits(model), atol=2e-4, rtol=1e-4)


def test_a_trainer_step_on_a_live_edit_gives_a_checkpoint_that_keeps_the_edit(tmp_path):
    model = apply(tiny_model(), *EDITS)
    before, weights = loss(model), copy.deepcopy(dict(model.named_parameters()))
    train(model, tmp_path, 1, save_steps=1)
    assert loss(model) < before
    assert [name for name, values in model.named_parameters() if torch.equal(values, weights[name])] == []
    assert_close(logits(hs.load(tmp_path / "checkpoint-1", device="cpu")[0]), logits(model), atol=1e-6, rtol=0)


def test_pipeline_generates_what_greedy_decoding_without_a_cache_does(folder):
    model, tokenizer = hs.load(folder, device="cpu")
    token_ids = torch.tensor([tokenizer("Once upon a time")["input_ids"]])
    for _ in range(4):
        token_ids = torch.cat([token_ids, logits(model, token_ids)[:, -1:].argmax(-1)], 1)
    for source in ({"model": model, "tokenizer": tokenizer}, {"model": str(folder), "trust_remote_code": True}):
        generator = transformers.pipeline("text-generation", device="cpu", **source)
        (result,) = generator("Once upon a time", max_new_tokens=4, do_sample=False, return_tensors=True)
        assert result["generated_token_ids"] == token_ids[0].tolist()
