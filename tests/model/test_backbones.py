"""Heads on backbones that transformers has no token classifier for, and on vision-language checkpoints."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import prmtrain
from benchmarks import architectures, tiny_configs
from prmtrain import PRM
from prmtrain.errors import InputError
from prmtrain.model import forward as forward_module
from prmtrain.model.architecture import head_shape
from prmtrain.model.backbone import VERSION_KEY
from prmtrain.model.batch import make_batch
from prmtrain.model.forward import MarkerForward
from tests.support import oracle, runs, tiny
from tests.support.backbones import save_backbone
from tests.support.forests import forests
from tests.support.models import FOREST, load, packs_of, sees_siblings, summed_loss
from tests.support.runs import SOLUTION, scores

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5
LORA = ("lora.r=2", "train.learning_rate=0.01")
# A family, how it is trained, and the class that its export names.
CASES = [
    ("gemma4", (), "Gemma4TextForTokenClassification"),
    ("qwen3_vl", ("prm.head=scalar", *LORA), "Qwen3VLTextForTokenClassification"),
    ("qwen3_5", (), "Qwen3_5ForTokenClassification"),
    ("qwen3_5_moe", ("data.neutral=class",), "Qwen3_5MoeTextForTokenClassification"),
    ("nemotron_h", ("prm.head=scalar", *LORA), "NemotronHForTokenClassification"),
    ("granitemoehybrid", ("prm.head=label_token",), "GraniteMoeHybridForTokenClassification"),
    ("lfm2", (), "Lfm2ForTokenClassification"),
    ("llava", (), "LlamaForTokenClassification"),
]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return functools.cache(lambda name, **changes: save_backbone(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="module")
def gemma4(backbone):
    """Our classifier on Gemma 4, with shared keys and two sizes of head, and the stock model from the same folder."""
    folder = backbone("gemma4", sliding_window=tiny.WINDOW, initializer_range=0.02)
    model, spec, _ = load(folder, "two-class")
    return model.train(), spec, hf.Gemma4ForConditionalGeneration.from_pretrained(folder)


def gemma4_errors(model, spec, stock, rows, kernel):
    """The relative errors of the loss and gradient on a tree, against the stock model's hidden states row by row."""

    def row_by_row(input_ids):
        return hf.modeling_outputs.TokenClassifierOutput(logits=model.score(stock.model(input_ids).last_hidden_state))

    expected = oracle.mean_loss(row_by_row, rows, spec)
    (batch,) = [make_batch(pack, "tree") for pack in packs_of(rows, spec, "tree", 1000)]
    loss = summed_loss(MarkerForward(model, "tree", kernel)(model, batch), batch, spec) / batch.target_mass.sum()
    twin = torch.nn.ModuleList([stock.model.language_model, model.score])
    gradients = oracle.gradient(model, loss), oracle.gradient(twin, expected)
    return oracle.relative_error(loss, expected), oracle.relative_error(*gradients)


@pytest.mark.parametrize("checkpointing", [False, True])
@settings(max_examples=8)
@given(rows=forests(), kernel=st.sampled_from(["tiles", "dense"]))
def test_gemma4_on_trees_matches_the_stock_model(gemma4, checkpointing, rows, kernel):
    model, passes = gemma4[0], []
    model.activation_checkpointing_enable() if checkpointing else model.activation_checkpointing_disable()
    with model.model.language_model.layers[0].self_attn.register_forward_pre_hook(lambda *_: passes.append(1)):
        loss, gradient = gemma4_errors(*gemma4, rows, kernel)
    print(f"relative error: loss {loss:.1e} gradient {gradient:.1e}")
    assert max(loss, gradient) < TOLERANCE
    assert len(passes) == 1 + checkpointing


def test_gemma4_with_a_wrong_mask_fails(gemma4, monkeypatch):
    monkeypatch.setattr(forward_module, "tree_masks", sees_siblings)
    assert gemma4_errors(*gemma4, FOREST, "dense")[1] > 1000 * TOLERANCE


def test_gemma4s_layers_may_differ_in_shape(train, backbone):
    assert head_shape(hf.AutoConfig.from_pretrained(backbone("gemma4"))) == (4, 4, 16)  # asked for on a GPU only
    model = f"model.name_or_path={backbone('gemma4', hidden_size_per_layer_input=0)}"
    assert len(PRM.from_pretrained(train(model, "model.layers=2").folder).model.model.language_model.layers) == 2
    assert "must end in a full-attention layer" in train(model, "model.layers=3", name="odd").err


def card_scores(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    exec(re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], scope := {})
    return scope["step_scores"](*SOLUTION)


@pytest.mark.parametrize(("family", "overrides", "saved_as"), CASES, ids=[case[0] for case in CASES])
def test_a_family_resumes_reloads_and_exports(train, cli, backbone, tmp_path, monkeypatch, family, overrides, saved_as):
    base = backbone(family, logits_scaling=4.0) if family == "granitemoehybrid" else backbone(family)
    recipe = (f"model.name_or_path={base}", "train.max_steps=3", "train.save_steps=2", *overrides)
    run = train(*recipe)
    assert run.code == 0, run.err
    runs.as_if_killed(run.folder, tmp_path / "resumed", 2)
    resumed = train(*recipe, "train.resume=true", name="resumed")
    assert resumed.metrics["resumed_from_step"] == 2
    assert torch.equal(runs.weights(resumed.folder), runs.weights(run.folder))

    expected, exported = scores(run.folder), tmp_path / "exported"
    assert abs(expected[0] - expected[1]) > 10 * TOLERANCE
    assert (result := cli("export", run.folder, "--output-dir", exported)).code == 0, result.err
    assert json.loads((exported / "config.json").read_text())["architectures"] == [saved_as]
    assert card_scores(exported, monkeypatch) == pytest.approx(expected, abs=TOLERANCE)


def test_babelscapes_interface_needs_no_stock_classifier(train, cli, backbone, tmp_path, monkeypatch):
    run = train(f"model.name_or_path={backbone('olmoe')}", "prm.template=babelscape")
    assert (result := cli("export", run.folder, "--output-dir", tmp_path / "b", "--format", "babelscape")).code == 0, (
        result.err
    )
    assert card_scores(tmp_path / "b", monkeypatch) == pytest.approx(scores(run.folder), abs=TOLERANCE)


def test_a_live_model_lends_its_text_model_and_no_tower_is_saved(backbone, rows_file, tmp_path):
    stock = hf.AutoModelForImageTextToText.from_pretrained(backbone("qwen3_vl"))
    recipe = {"train": {"output_dir": str(tmp_path), "max_steps": 2, "learning_rate": 0.01}}
    assert prmtrain.train(recipe, data=str(rows_file), model=stock).metrics["layout"] == "tree"
    saved = load_file(tmp_path / "model.safetensors")
    text = {f"model.language_model.{name}": each for name, each in stock.model.language_model.state_dict().items()}
    assert saved.keys() - text.keys() == {"score.weight", "score.bias"}
    assert all(torch.equal(saved[name], weight) for name, weight in text.items())


def test_a_newer_layout_is_refused(trained, tmp_path):
    file = shutil.copytree(trained(family="gemma3"), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {VERSION_KEY: config[VERSION_KEY] + 1}))
    with pytest.raises(InputError, match="Upgrade prmtrain"):
        PRM.from_pretrained(file.parent)


def test_recipes_that_got_label_tokens_by_default_keep_them(train, base_model, tmp_path):
    recipe = (f"model.name_or_path={base_model('gemma3')}", "train.save_steps=1")
    begun = train(*recipe, "prm.head=label_token")
    runs.as_if_killed(begun.folder, tmp_path / "resumed", 1)
    resumed = train(*recipe, "train.resume=true", name="resumed")
    assert torch.equal(runs.weights(resumed.folder), runs.weights(begun.folder))
    assert train(*recipe, "prm.loss=full_vocabulary", name="words").code == 0


def test_a_routers_auxiliary_loss_is_left_out_with_a_warning(train, backbone):
    asking, silent = (
        train(f"model.name_or_path={backbone('olmoe', **changes)}", "prm.head=label_token", name=str(len(changes)))
        for changes in ({"output_router_logits": True}, {})
    )
    assert "auxiliary loss is not added" in asking.err
    assert "auxiliary" not in silent.err
    assert asking.metrics["layout"] == "tree"
    assert torch.equal(runs.weights(asking.folder), runs.weights(silent.folder))


def test_the_survey_sees_an_error_that_the_start_up_check_is_too_short_for(monkeypatch):
    assert architectures.examine("gemma3_text").runs_as == "trees"
    monkeypatch.setattr(forward_module, "windows_by_layer", lambda config: [None] * config.num_hidden_layers)
    assert architectures.examine("gemma3_text").runs_as == "WRONG"


@pytest.mark.parametrize(("model_type", "runs_as"), [("doge", "trees"), ("llama4", "rows")])
def test_unusual_architectures_score_as_the_stock_model(model_type, runs_as):
    assert architectures.examine(model_type).runs_as == runs_as


def test_the_survey_builds_no_large_model(monkeypatch):
    monkeypatch.setattr(tiny_configs, "_SIZES", {})
    assert "weights" in architectures.examine("llama").why
