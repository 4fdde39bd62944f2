"""Two uses of the library that must give the same model in one process and under any launcher."""

from transformers import AutoModelForTokenClassification

import prmtrain
from examples.own_ranking_loss import RankSteps
from prmtrain import trl
from tests.support import tiny, trl_script

ROWS = [
    {"prompt": row["problem"], "completions": row["steps"], "labels": [each is not False for each in row["labels"]]}
    for row in tiny.branching_rows()
]
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}


def library(start, folder):
    """A live model, rows in memory and a loss over traces. Some packs hold no pair, and one rank gets an empty pass."""
    settings = ONE_STEP | {"output_dir": folder, "use_cpu": True, "packs_per_step": 99, "packs_per_pass": 2}
    model = AutoModelForTokenClassification.from_pretrained(start)
    recipe = {"train": settings, "packing": {"max_tokens": 30}}
    result = prmtrain.train(recipe, data=iter(ROWS), model=model, objective=RankSteps)
    performance = prmtrain.evaluate(ROWS, model=result.prm, resamples=0, perturb=0)
    assert performance["num_instances"] == len(ROWS)


def trl_import(start, folder):
    trl_script.run(trl, start, ROWS, folder, per_device_train_batch_size=3, gradient_accumulation_steps=4, **ONE_STEP)
