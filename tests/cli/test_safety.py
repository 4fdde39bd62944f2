"""No recipe, template or model runs code unless it is trusted, and no secret is stored or shown."""

import json
import os
import shutil

import pytest
import torch
from transformers import modeling_utils

from prmtrain import PRM, InputError
from prmtrain.model.heads.base import head_of
from prmtrain.model.load import open_model

SECRET = "not-a-real-secret-0123456789"


@pytest.fixture
def ran(tmp_path):
    """The folder that each test's code would make."""
    return tmp_path / "ran"


@pytest.fixture
def no_hub_kernels(monkeypatch):
    """The kernels that transformers tries to fetch; none is fetched."""
    asked = []
    monkeypatch.setattr(modeling_utils, "kernelize", lambda *_, **__: asked.append("layers"))
    monkeypatch.setattr(modeling_utils, "lazy_import_flash_attention", lambda name, **_: asked.append(name))
    return asked


def changed(source, folder, file="config.json", **values):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("checkpoint-*"))
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | values))
    return folder


def with_code(folder, ran, imports):
    (folder / "own.py").write_text(f"import os\nos.makedirs({str(ran)!r}, exist_ok=True)\n{imports}\n")
    return folder


def test_a_models_code_runs_only_when_trusted(base_model, tmp_path, ran, train, monkeypatch):
    folder = changed(base_model("llama"), tmp_path / "m", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with_code(folder, ran, "raise ImportError('that is enough')")
    assert "set model.trust_remote_code=true" in train(f"model.name_or_path={folder}").err
    assert not ran.exists()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    assert "trust_remote_code is on" in train(f"model.name_or_path={folder}", "model.trust_remote_code=true").err
    assert ran.exists()


def test_code_that_a_known_model_or_an_adapter_offers_is_passed_over(trained, tmp_path, ran, monkeypatch):
    offers = dict.fromkeys(("AutoConfig", "AutoModelForTokenClassification"), "own.Own")
    whole = with_code(changed(trained(), tmp_path / "whole", auto_map=offers), ran, "")
    mapping = {"parent_library": "own", "base_model_class": "Own"}
    adapter = changed(trained("lora.r=2"), tmp_path / "adapter", "adapter_config.json", auto_mapping=mapping)
    monkeypatch.syspath_prepend(with_code(adapter, ran, ""))
    for folder in (whole, adapter):
        PRM.from_pretrained(folder)
    assert not ran.exists()


def test_no_kernel_is_fetched_unless_it_is_named_and_trusted(trained, tmp_path, no_hub_kernels):
    named = dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "some/kernel")
    folder = changed(trained(), tmp_path / "m", **named)
    PRM.from_pretrained(folder)
    with pytest.raises(InputError, match=r"some/kernel is code from the Hub.*trust_remote_code"):
        PRM.from_pretrained(folder, attn_implementation="some/kernel")
    assert no_hub_kernels == []
    source = open_model(str(folder), trust_remote_code=True)
    source.model(head_of(source.spec), dtype=torch.float32, attn_implementation="some/kernel")
    assert set(no_hub_kernels) == {"some/kernel"}


class _Call:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("published", [False, True])
def test_pickled_weights_are_not_run(trained, tmp_path, ran, published):
    folder = changed(trained(), tmp_path / "m")
    for name in ["model.safetensors", *["prm.json"] * published]:
        (folder / name).unlink()
    torch.save({"weight": _Call(ran)}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        PRM.from_pretrained(folder)
    assert not ran.exists()


def test_a_chat_template_cannot_leave_its_sandbox(base_model, tmp_path, ran, train, cli, rows_file):
    folder = changed(base_model("llama"), tmp_path / "m")
    (folder / "chat_template.jinja").write_text(f"{{{{ cycler.__init__.__globals__.os.mkdir({str(ran)!r}) }}}}")
    model = f"model.name_or_path={folder}"
    tuned = cli("sft", model, f"data.train={rows_file}", "data.chat=true", f"train.output_dir={tmp_path / 'sft'}")
    for result in (train(model, "prm.template=fover"), tuned):
        assert (result.code, "unsafe" in result.err) == (2, True), result.err
    assert not ran.exists()


@pytest.mark.parametrize(
    "override",
    [
        f"train.hub_token={SECRET}",
        f"hf_hub_token={SECRET}",
        f"train.deepspeed={{comet: {{api_key: {SECRET}}}}}",
        f"data.train={{path: json, data_files: 'https://me:{SECRET}@data.invalid/a.json'}}",
        f"data.eval=https://data.invalid/a.json?access_token={SECRET}",
        f"https://me:{SECRET}@data.invalid",
        f"train.run_name=hf_{'x' * 34} {SECRET}",
        f"train.run_name=the-value-of-{SECRET}!",
    ],
    ids=range(8),
)
def test_a_secret_is_refused_before_anything_is_written(train, monkeypatch, override):
    monkeypatch.setenv("WANDB_API_KEY", f"{SECRET}!")
    result = train(override)
    assert (result.code, result.folder.exists()) == (2, False)
    assert "take no secret" in result.err
    assert SECRET not in result.err


@pytest.mark.parametrize(
    "more",
    [
        f"  train: {{values: [{{hub_token: {SECRET}}}]}}",
        "command: [train, quickstart, 'train.run_name=${envvar:HF_TOKEN}']",
    ],
)
def test_a_sweep_stores_no_secret(cli, tmp_path, monkeypatch, more):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    (tmp_path / "s.yaml").write_text(f"method: grid\nparameters:\n  train.seed: {{value: 1}}\n{more}")
    result = cli("sweep", tmp_path / "s.yaml", "--output-dir", tmp_path / "out")
    assert (result.code, (tmp_path / "out").exists()) == (2, False)
    assert "take no secret" in result.err
    assert SECRET not in result.err


def test_a_run_holds_none_of_the_environments_secrets(train, monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "OPENAI_API_KEY", "VLLM_API_KEY"):
        monkeypatch.setenv(name, SECRET)
    result = train("train.save_steps=1")
    files = [path for path in result.folder.rglob("*") if path.is_file()]
    assert {"optimizer.pt", "recipe.yaml", "log.jsonl"} <= {path.name for path in files}
    assert [path for path in files if SECRET.encode() in path.read_bytes() or path.suffix == ".bin"] == []
    assert SECRET not in result.out + result.err
