"""A script for TRL 1.13's PRMTrainer. Usage: trl_script.py MODULE JOBS, where MODULE has PRMConfig and PRMTrainer.

For each job it saves, in the job's folder: the model, the token ids, the logged losses and the evaluation.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForTokenClassification, AutoTokenizer, set_seed


def run(module, model, rows, folder, lora=False, **settings):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    classifier = AutoModelForTokenClassification.from_pretrained(model, num_labels=2)
    args = module.PRMConfig(output_dir=str(folder), use_cpu=True, bf16=False, report_to="none", **settings)
    trainer = module.PRMTrainer(
        model=classifier,
        args=args,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="TOKEN_CLS", r=2) if lora else None,
    )
    trainer.train()
    metrics = trainer.evaluate()
    trainer.save_model(args.output_dir)
    seen = {
        "rows": [trainer.train_dataset.to_list(), trainer.eval_dataset.to_list()],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "steps": trainer.state.global_step,
        "evaluation": {key: metrics[key] for key in ("eval_loss", "eval_accuracy")},
    }
    if args.should_save:
        Path(folder, "seen.json").write_text(json.dumps(seen))
    return trainer


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[2]).read_text()):
        run(import_module(sys.argv[1]), **job)
