import json
import sys

import pytest
import torch

from prmtrain.model import forward
from prmtrain.model.attention import kernels
from tests.support import runs, tiny
from tests.support.models import sees_siblings

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    yield
    assert not [*(tmp_path / "home").iterdir()]


def test_alone_it_measures_the_demonstration_model(cli):
    result = cli("doctor", "train.use_cpu=true", "--json")
    report = json.loads(result.out)
    assert (result.code, report["device"], report["kernel"], report["faults"]) == (0, "cpu", "tiles", {})
    assert 0 < report["gradient_error"] < 1e-5 and report["tokens_per_second"] > 0
    assert report["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("keys", [("train.bf16=true", "lora.r=2"), ("prm.head=label_token", "packing.layout=rows")])
def test_a_recipes_report_names_no_path_and_ignores_its_data_and_trackers(cli, base_model, keys):
    model = base_model("llama")
    result = cli(
        "doctor", "quickstart", f"model.name_or_path={model}", "train.report_to=wandb", "data.train=gone", *keys
    )
    assert result.out.endswith("All checks passed.\n"), result.err
    assert ("bfloat16" in result.out) == ("train.bf16=true" in keys)
    assert model.name not in result.out and "tokens a second" in result.out


def test_a_wrong_backward_pass_fails(cli, base_model, monkeypatch):
    """The start-up check cannot see this, since the values are right."""
    call = kernels.Tiles.__call__
    monkeypatch.setattr(kernels.Tiles, "__call__", lambda self, q, k, *rest: call(self, q, k.detach() + 0 * k, *rest))
    result = cli("doctor", f"model.name_or_path={base_model('llama')}", "train.use_cpu=true")
    assert result.code == 2 and "FAILED, gradient" in result.out and "tokens a second" in result.out


def test_a_failed_check_still_gives_a_report(cli, base_model, monkeypatch):
    monkeypatch.setattr(forward, "tree_masks", sees_siblings)
    keys = (f"model.name_or_path={base_model('llama')}", "packing.layout=tree", "packing.kernel=dense")
    result = cli("doctor", *keys, "--json")
    report = json.loads(result.out)
    assert (result.code, set(report["faults"]), report["tokens_per_second"]) == (2, {"gradient", "training"}, None)


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
@pytest.mark.parametrize(("config", "strategy"), [("cpu_zero3", "zero3"), ("fsdp2", "fsdp")])
def test_under_a_launcher_it_checks_the_launch(base_model, tmp_path, config, strategy):
    launch = runs.launcher(f"{config}.yaml", "--num_processes", 2, "--main_process_port", 0, "-m", "prmtrain")
    printed = runs.finish([*launch, "doctor", f"model.name_or_path={base_model('llama')}"], tmp_path / "log")
    assert printed.count("All checks passed.") == 1
    assert "gloo sums" in printed and f"training        {strategy}, float32" in printed


def test_an_adapter_is_checked_on_its_bases_first_layers(cli, trained, tmp_path):
    base = tiny.save_base_model(tmp_path / "deep", "llama", num_hidden_layers=3)
    result = cli("doctor", f"model.name_or_path={trained('lora.r=2', f'model.name_or_path={base}')}")
    assert result.code == 0, result.err
