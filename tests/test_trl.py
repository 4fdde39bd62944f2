"""One script, run with TRL 1.13 itself and with its import changed to `prmtrain.trl`."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from datasets import Dataset

from prmtrain import PRM, InputError, trl
from tests.support import oracle, runs, tiny, trl_script

ROWS = [
    {"prompt": row["problem"], "completions": row["steps"], "labels": [each is not False for each in row["labels"]]}
    for row in tiny.branching_rows()
]
ODD_ROWS = [
    *ROWS[:-1],
    {"prompt": "<s>[INST] Is it?</s>", "completions": [" ки ", "", "x\n"], "labels": [True, False, True]},
]
# Two steps, each over all the rows, so that their order does not matter.
WHOLE = {"per_device_train_batch_size": 12, "max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
JOBS = {
    "plain": ("llama", ROWS, WHOLE),
    "lora": ("llama", ROWS, WHOLE | {"lora": True}),
    "bos": ("sentencepiece", ODD_ROWS, WHOLE | {"step_separator": " ки\n", "train_on_last_step_only": True}),
    "cut": ("llama", ROWS, WHOLE | {"max_length": 20, "max_completion_length": 14, "gradient_checkpointing": False}),
    "bert": ("bert", ROWS, WHOLE | {"step_separator": ";"}),
    "accumulated": ("llama", ROWS, WHOLE | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}),
    "epochs": ("llama", ROWS[:11], {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, base_model):
    root = tmp_path_factory.mktemp("trl")
    own = {"sentencepiece": tiny.save_base_model(root / "base", "llama", tiny.sentencepiece_tokenizer())}

    def job(name, side):
        family, rows, settings = JOBS[name]
        places = {"model": str(own.get(family) or base_model(family)), "folder": str(root / side / name)}
        return {**places, "rows": rows, "logging_steps": 1, "save_strategy": "no", **settings}

    job.root = root
    return job


@pytest.fixture(scope="module")
def both(jobs):
    """For a job's name: the folder that TRL wrote, and ours."""
    root = jobs.root
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", root / "old", "trl==1.13.0"]
    if subprocess.run(install, capture_output=True).returncode:
        pytest.skip("TRL 1.13 cannot be downloaded")
    (root / "jobs.json").write_text(json.dumps([jobs(name, "theirs") for name in JOBS]))
    command = [sys.executable, trl_script.__file__, "trl.experimental.prm", root / "jobs.json"]
    runs.finish(command, root / "log", env=runs.environment(PYTHONPATH=root / "old", HF_HUB_DISABLE_TELEMETRY=1))
    for name in JOBS:
        trl_script.run(trl, **jobs(name, "ours"))
    return lambda name: [root / side / name for side in ("theirs", "ours")]


def seen(folder):
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_the_ids_the_labels_and_the_number_of_steps_are_trls(both, name):
    theirs, ours = map(seen, both(name))
    assert (ours["rows"], ours["steps"]) == (theirs["rows"], theirs["steps"])


@pytest.mark.parametrize("name", ["plain", "lora", "bos", "cut", "bert"])
@pytest.mark.slow
def test_the_losses_the_evaluation_and_the_saved_weights_are_trls(both, name):
    theirs, ours = map(seen, both(name))
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5) and ours["losses"][0] != ours["losses"][1]
    assert ours["evaluation"] == pytest.approx(theirs["evaluation"], rel=1e-5)
    assert oracle.relative_error(*map(runs.weights, both(name))) < 1e-6
    files = [{path.name for path in folder.iterdir()} for folder in both(name)]
    assert files[1] - {"prm.json"} == files[0]


@pytest.mark.slow
def test_accumulation_does_not_change_the_loss_though_in_trl_it_does(both):
    (theirs, ours), (whole, _) = (map(seen, both(name)) for name in ("accumulated", "plain"))
    assert ours["losses"] == pytest.approx(whole["losses"], rel=1e-5)
    assert theirs["losses"][0] > 3 * whole["losses"][0]


@pytest.mark.parametrize("name", ["plain", "bos"])
@pytest.mark.slow
def test_the_saved_model_loads_in_transformers_and_scores_the_same_in_prmtrain(both, name):
    folder = both(name)[1]
    row, model = seen(folder)["rows"][1][0], hf.AutoModelForTokenClassification.from_pretrained(folder)
    assert json.loads((folder / "config.json").read_text()) == json.loads((both(name)[0] / "config.json").read_text())
    expected = model(torch.tensor([row["input_ids"]])).logits[0].softmax(-1)[torch.tensor(row["labels"]) != -100, 1]
    scored = PRM.from_pretrained(folder).score(ROWS[0]["prompt"], ROWS[0]["completions"])
    assert scored.step_scores == pytest.approx(expected.tolist(), abs=1e-5)


def test_training_computes_shared_tokens_once(jobs):
    trainer = trl_script.run(trl, **jobs("accumulated", "counted"))
    assert trainer.forward.layout == "tree"
    assert sum(trainer.loader.sizes) < 0.7 * sum(map(len, trainer.train_dataset["input_ids"]))


def test_the_trained_model_can_be_scored_live_in_mixed_precision(base_model, tmp_path):
    model, tokenizer = (
        auto.from_pretrained(base_model("llama")) for auto in (hf.AutoModelForTokenClassification, hf.AutoTokenizer)
    )
    args = trl.PRMConfig(str(tmp_path), use_cpu=True, max_steps=1, report_to="none")
    trl.PRMTrainer(model, args, train_dataset=Dataset.from_list(ROWS), processing_class=tokenizer).train()
    live, saved = PRM(model, tokenizer, format="trl"), PRM.from_pretrained(tmp_path / "checkpoint-1")
    assert live.score(*runs.SOLUTION).step_scores == pytest.approx(saved.score(*runs.SOLUTION).step_scores, abs=0.05)


def test_a_run_resumes_from_its_checkpoint(jobs):
    whole = trl_script.run(trl, **jobs("epochs", "resumed") | {"save_strategy": "steps", "save_steps": 3})
    expected = [weight.clone() for weight in whole.model.parameters()]
    whole.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-3")
    assert all(map(torch.equal, expected, whole.model.parameters()))


@pytest.mark.parametrize(
    ("given", "settings", "labels", "message"),
    [
        ({"data_collator": print}, {}, [1], "data_collator does not carry over"),
        ({"model_init": print}, {}, [1], "model_init does not carry over"),
        ({}, {"label_smoothing_factor": 0.1}, [1], "label_smoothing_factor does not carry over"),
        ({}, {}, [0.9], "for soft labels, use prmtrain.train"),
        ({}, {}, [-1], "row 0 has the label -1"),
        ({}, {"max_length": 1}, [1], "no row of train_dataset has a label"),
    ],
)
def test_what_cannot_carry_over_is_refused(base_model, tmp_path, given, settings, labels, message):
    model, args = base_model("llama"), trl.PRMConfig(str(tmp_path), use_cpu=True, bf16=False, **settings)
    with pytest.raises(InputError, match=message):
        trl.PRMTrainer(
            hf.AutoModelForTokenClassification.from_pretrained(model),
            args,
            train_dataset=Dataset.from_list([{"prompt": "P", "completions": ["a"], "labels": labels}]),
            processing_class=hf.AutoTokenizer.from_pretrained(model),
            **given,
        )
