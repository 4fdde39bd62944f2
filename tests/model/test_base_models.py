"""Real checkpoints are untidy. A run that starts from one can be saved and loaded, or is refused before a step."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from prmtrain import PRM
from prmtrain.model.demo import demo_tokenizer
from prmtrain.training.resumable import ResumableTrainer
from tests.support import tiny
from tests.support.runs import scores

pytestmark = pytest.mark.slow


@pytest.fixture
def added(tmp_path):
    """Two tokens more than the model has rows."""
    folder, tokenizer = tiny.save_base_model(tmp_path / "added", "llama"), demo_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens(["<calc>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("keys", [("prm.head=classifier",), ("prm.head=label_token",), ("packing.layout=rows",)])
def test_a_pad_token_without_a_row(train, cli, added, tmp_path, keys):
    run = train(f"model.name_or_path={added}", "train.save_steps=1", *keys)
    assert scores(run.folder) == scores(run.folder / "checkpoint-2")
    assert hf.AutoModel.from_pretrained(run.folder).config.pad_token_id is None
    assert cli("export", run.folder, "--output-dir", tmp_path / "exported").code == 0


def test_a_token_without_a_row_is_text_in_a_step(train, base_model, added, tmp_path):
    row = {"problem": "Q [PAD]", "steps": ["<calc>1+1", "3"], "labels": [True, False]}
    data = f"data.train={tiny.write_jsonl(tmp_path / 'calc.jsonl', [row])}"
    runs = [train(f"model.name_or_path={base}", data, name=f"{base.name}-run") for base in (added, base_model("llama"))]
    ours, plain = (PRM.from_pretrained(run.folder).score(row["problem"], row["steps"]).step_scores for run in runs)
    assert ours == plain


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"top_p": 0.5, "length_penalty": 2.0}])
def test_a_sampling_setting_without_sampling(train, cli, tmp_path, settings):
    base = tiny.save_base_model(tmp_path / "base", "llama")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 0, "max_new_tokens": 7, **settings}))
    run = train(f"model.name_or_path={base}", "prm.head=label_token")
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"problem": "Q", "solution": "a"}])
    tuned = cli("sft", f"model.name_or_path={base}", f"data.train={pairs}", f"train.output_dir={tmp_path / 'sft'}")
    for result, folder in ((run, run.folder), (tuned, tmp_path / "sft")):
        kept = json.loads((folder / "generation_config.json").read_text())
        assert kept["max_new_tokens"] == 7 and not kept.keys() & settings.keys()
        assert all(f"{key}={value}" in result.err for key, value in settings.items())


def test_what_stops_a_save_is_found_before_the_first_step(train, monkeypatch):
    steps = []
    monkeypatch.setattr(ResumableTrainer, "count_step", steps.append)
    with monkeypatch.context() as patch:
        patch.setattr(hf.PreTrainedModel, "save_pretrained", lambda *_, **__: int("untidy"))
        run = train()
    assert run.code == 2 and "cannot save" in run.err and "untidy" in run.err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    run = train(name="full")
    assert run.code == 2 and "train.save_strategy=no" in run.err
    assert not steps


def test_a_base_that_is_stored_in_4_bits(train, base_model, tmp_path):
    pytest.importorskip("bitsandbytes")
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head"])
    small = hf.AutoModelForCausalLM.from_pretrained(base_model("llama"), quantization_config=nf4, device_map="cpu")
    small.save_pretrained(tmp_path / "small")
    demo_tokenizer().save_pretrained(tmp_path / "small")
    run = train(f"model.name_or_path={tmp_path / 'small'}", "lora.r=4", "model.load_in_4bit=true")
    assert run.code == 0, run.err
    assert len(set(scores(run.folder))) == 2


def test_modules_that_are_trained_whole_stay_in_fp32(train):
    keys = ("lora.r=4", "model.dtype=bfloat16", "lora.modules_to_save=[embed_tokens,norm]", "train.learning_rate=1e-4")
    run = train(*keys, "train.max_steps=10")
    saved = load_file(run.folder / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    assert (saved["base_model.model.model.norm.weight"] != 1).all()
    assert len(set(scores(run.folder, dtype="bfloat16"))) == 2


def test_the_usual_lora_targets_reach_a_mixtures_experts(train, tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = hf.Qwen3MoeConfig(vocab_size=len(demo_tokenizer()), **shape, **experts)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "moe")
    demo_tokenizer().save_pretrained(tmp_path / "moe")
    keys = (f"model.name_or_path={tmp_path / 'moe'}", "lora.r=4", "train.max_steps=3")
    run = train(*keys, "lora.target_modules=[q_proj,v_proj,gate_proj,up_proj,down_proj]")
    saved = load_file(run.folder / "adapter_model.safetensors")
    assert [bool(tensor.any()) for name, tensor in saved.items() if "experts" in name and "lora_B" in name] == [
        True
    ] * 2
    assert len(set(scores(run.folder))) == 2
    assert "no module named 'typo'" in train(*keys, "lora.target_modules=[up_proj,typo]", name="typo").err


def test_a_quantisation_of_null_is_none(train, tmp_path):
    file = tiny.save_base_model(tmp_path / "base", "llama") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": None}))
    assert len(set(scores(train(f"model.name_or_path={file.parent}").folder))) == 2
