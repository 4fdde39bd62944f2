"""Each way in which a model cannot be had has its own message, through the real Hub client and a local server."""

import json
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http

from prmtrain import PRM, InputError
from prmtrain.model.heads.classifier import ClassifierHead
from prmtrain.model.load import open_model
from tests.support import local_hub

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    """Point this process's clients at an address, with an empty cache, no token and no pauses between tries."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))

    def use(address):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)

    _http.close_session()
    yield use
    _http.close_session()


def copy(source, folder, **files):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("checkpoint-*"))
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("local/gated", None, "it is gated. Ask for access .* `hf auth login`"),
        ("local/missing", None, "no folder and no model on the Hub has that name"),
        ("local/pointer", None, "its model.safetensors on the Hub is a Git LFS pointer"),
        ("local/pointer", "no-such-revision", "no branch, tag or commit 'no-such-revision'"),
    ],
)
def test_on_the_hub(use_hub, trained, tmp_path, name, revision, message):
    models = {"local/gated": trained(), "local/pointer": copy(trained(), tmp_path / "m", model_safetensors=POINTER)}
    with local_hub.serve(models, gated=["local/gated"]) as address:
        use_hub(address)
        with pytest.raises(InputError, match=message):
            PRM.from_pretrained(name, revision=revision)


def test_without_a_network(use_hub, trained, monkeypatch):
    with local_hub.serve({"local/whole": trained(), "local/part": trained("lora.r=2")}) as address:
        use_hub(address)
        expected = PRM.from_pretrained("local/whole").score("P", ["a"]).step_scores
        assert open_model("local/part").spec is not None  # which fetches no weights
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match=r"the Hub cannot be reached. Check the network"):
            PRM.from_pretrained("local/other")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        part = open_model("local/part")
        for load in (
            lambda: PRM.from_pretrained("local/other"),
            lambda: part.model(ClassifierHead(part.spec), dtype=torch.float32),
        ):
            with pytest.raises(InputError, match="not all in the cache, and HF_HUB_OFFLINE is set"):
                load()
        with pytest.raises(InputError, match=r"the tokenizer .* the cache may lack a file"):
            _ = part.tokenizer
        assert PRM.from_pretrained("local/whole").score("P", ["a"]).step_scores == expected


def test_an_adapter_whose_base_model_is_out_of_reach(use_hub, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    file = copy(trained("lora.r=2"), tmp_path / "m") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "local/base"}))
    with pytest.raises(InputError, match=r"needs its base model.*local/base.*HF_HUB_OFFLINE is set"):
        PRM.from_pretrained(file.parent)


def test_a_full_gpu_is_not_taken_for_a_bad_model(base_model, monkeypatch):
    def fill(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fill)
    with pytest.raises(torch.OutOfMemoryError):
        open_model(str(base_model("llama"))).model(None, dtype=torch.float32)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model_safetensors": POINTER}, r"model.safetensors is a Git LFS pointer. .*`git lfs pull`"),
        ({"tokenizer_json": POINTER}, "tokenizer.json is a Git LFS pointer"),
        ({"model_safetensors": "cut", "optimizer_pt": POINTER}, "cannot load the weights"),
        ({"tokenizer_json": "{}"}, "cannot load the tokenizer"),
        ({"config_json": '{"model_type": "llama", "hidden_size": "wide"}'}, "cannot load the model .*hidden_size"),
    ],
)
def test_in_a_folder(base_model, tmp_path, files, message):
    source = open_model(str(copy(base_model("llama"), tmp_path / "m", **files)))
    with pytest.raises(InputError, match=message):
        source.tokenizer, source.model(None, dtype=torch.float32)
