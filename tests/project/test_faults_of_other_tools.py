"""Faults that other PRM tools have had, where no test of a single part rules them out."""

import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

from benchmarks.workloads import prepared
from prmtrain import PRM, InputError, Trace
from prmtrain.config.load import load_recipe
from prmtrain.training.defaults import model_source
from tests.support import known_policy, tiny


@contextmanager
def passes():
    """The token ids of every forward pass in this process."""
    seen = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            seen.append(inputs[0].flatten().tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield seen


@pytest.fixture(scope="module")
def merging_base(tmp_path_factory):
    return tiny.save_base_model(tmp_path_factory.mktemp("merging"), "llama", tiny.merging_tokenizer())


@pytest.mark.parametrize("marker", ["ки", " ки"])
def test_any_marker_keeps_every_label_and_no_step_is_without_one(train, merging_base, tmp_path, marker):
    steps = ["a=1.", "b=2 ", "c"]
    rows = [{"problem": name, "steps": steps, "labels": [label] * 3} for name, label in [("P", False), ("Q", None)]]
    data = f"data.train={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}"
    one_by_one = ("packing.max_tokens=1", "train.packs_per_step=1", "train.max_steps=-1", "train.num_train_epochs=1")
    run = train(f"model.name_or_path={merging_base}", data, f'prm.marker="{marker}"', *one_by_one)
    assert (run.metrics["labelled_steps"], run.metrics["steps"]) == (3, 1)
    assert run.metrics["counts"]["traces_without_labels"] == 1
    assert 0 < run.metrics["train_loss"] < 100


def test_training_scoring_evaluation_and_serving_read_the_same_ids(cli, train, evaluate, serve, merging_base, tmp_path):
    row = {"problem": "Q", "steps": ["x = 2.", "y = 3."], "labels": [True, False]}
    path, tokenizer = tiny.write_jsonl(tmp_path / "rows.jsonl", [row]), tiny.merging_tokenizer()
    expected = [token for text in ("Q\n\nx = 2.", "\n\n", "y = 3.", "\n\n") for token in tokenizer.encode(text)]
    assert expected != tokenizer.encode("Q\n\nx = 2.\n\ny = 3.\n\n")
    model = tmp_path / "run"
    for command in (
        lambda: train(f"model.name_or_path={merging_base}", f"data.train={path}"),
        lambda: cli("score", path, "--model", model),
        lambda: evaluate(path, "--model", model, "--perturb", 0),
        lambda: cli("score", path, "--model", model, "--server", serve(model)),
    ):
        with passes() as seen:
            assert command().code == 0
        assert expected in seen


def test_a_model_with_another_tokenizer_is_refused_when_it_is_loaded(trained, tmp_path):
    folder = shutil.copytree(trained(), tmp_path / "prm")
    tiny.sentencepiece_tokenizer().save_pretrained(folder)
    with pytest.raises(InputError, match="not the one this PRM was trained with"):
        PRM.from_pretrained(folder)


def test_masked_soft_and_late_labels_are_the_same_from_the_cache(tmp_path, caplog):
    row = {"prompt": "P", "completions": list("abcdef"), "labels": [True, False, -100, True, 0.25, None]}
    recipe = load_recipe(
        None, ["model.name_or_path=demo:tiny", f"data.train={tiny.write_jsonl(tmp_path / 'r', [row])}"]
    )
    caplog.set_level("INFO", "prmtrain")
    for _ in range(2):
        (pack,) = prepared(recipe, model_source(recipe.model)).train.packs
        assert pack.owners[:, 1].tolist() == [0, 1, 3, 4]
        assert pack.target_mass.tolist() == [[0, 1], [1, 0], [0, 1], [0.75, 0.25]]
    assert caplog.messages.count("Preparing the data.") == 1


def test_a_wrong_solution_with_no_wrong_step_is_reported_and_is_no_right_sample(evaluate):
    rows = [
        {"problem": "P", "steps": [step], "label": error, "final_answer_correct": right, "step_scores": [score]}
        for step, error, right, score in [("a", -1, False, 0.9), ("b", -1, True, 0.8), ("c", 0, False, 0.1)]
    ]
    run = evaluate(rows)
    assert "wrong solutions with no wrong step: 1" in run.err
    assert (run.at("best_of_n.min.3"), run.at("best_of_n.oracle.1")) == pytest.approx((0, 1 / 3))


@pytest.mark.parametrize("search", ["all", "binary"])
def test_no_prefix_is_rolled_out_twice_and_no_rollout_is_used_twice(search):
    drawn = Counter()

    @dataclass(frozen=True)
    class Counting(known_policy.Known):
        def sample(self, prompts):
            drawn.update((prompt.prefix, seed) for prompt in prompts for seed in prompt.seeds())
            return super().sample(prompts)

    trace = known_policy.solution([1, 1, 0, 0])
    result = known_policy.label(trace, trace, policy=Counting(), rollouts=4, search=search)
    assert set(drawn.values()) == {1}
    assert len(drawn) == result.counts["rollouts"] == {"all": 12, "binary": 8}[search]


def test_twenty_steps_take_one_pass_and_so_does_a_batch_of_rewards(trained):
    prm, steps = PRM.from_pretrained(trained()), [f"{n} + 1" for n in range(20)]
    completions = ["\n\n".join(steps[start:]) for start in (0, 12, 19)]
    reward = prm.reward_function(aggregate="last")
    with passes() as seen:
        scores, rewards = prm.score("Q", steps).step_scores, reward(prompts=["Q", "R", "Q"], completions=completions)
    assert len(seen) == 2
    assert scores == pytest.approx([prm.score("Q", steps[: n + 1]).step_scores[-1] for n in range(20)], abs=1e-5)
    alone = [reward(prompts=[prompt], completions=[text])[0] for prompt, text in zip("QRQ", completions, strict=True)]
    assert rewards == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}), ("mixtral", {})],
)
def test_neither_dynamic_rope_nor_a_router_lets_one_branch_move_another(train, tmp_path, family, changes):
    base = tiny.save_base_model(tmp_path / "base", family, max_position_embeddings=64, **changes)
    prm = PRM.from_pretrained(train(f"model.name_or_path={base}", "train.max_steps=0").folder, layout="tree")
    traces = [Trace("Q", ["a", letter * 50]) for letter in "xyz"]
    together = [scored.step_scores[1] for scored in prm.score_traces(traces)]
    assert together == pytest.approx([prm.score("Q", trace.steps).step_scores[1] for trace in traces], abs=1e-5)
    with pytest.raises(InputError, match="reads at most 64"):
        prm.score_traces([*traces, Trace("Q", ["a", "w" * 70])])
