"""Improve a policy with TRL's GRPO, rewarded by a PRM."""

import argparse
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from prmtrain import PRM, read_traces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="runs/quickstart-sft")
    parser.add_argument("--prm", default="runs/quickstart")
    parser.add_argument("--problems", default="demo:arithmetic", help="any traces; only their problems are read")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--output-dir", default="runs/grpo")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    arguments = parser.parse_args()
    if any(Path(arguments.output_dir).glob("*")):
        parser.error(f"{arguments.output_dir} is not empty. Give a new --output-dir.")

    # Before GRPOConfig, after which ZeRO-3 or FSDP would shard whatever is loaded.
    reward = PRM.from_pretrained(arguments.prm).reward_function(splitter="blank_line", aggregate="min")
    problems = dict.fromkeys(trace.problem for trace in read_traces(arguments.problems))
    config = GRPOConfig(
        output_dir=arguments.output_dir,
        max_steps=arguments.steps,
        learning_rate=arguments.learning_rate,
        per_device_train_batch_size=64,
        num_generations=8,
        max_completion_length=32,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=0.1,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_list([{"prompt": f"{problem}\n\n"} for problem in problems])
    trainer = GRPOTrainer(model=arguments.policy, reward_funcs=reward, args=config, train_dataset=prompts)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
