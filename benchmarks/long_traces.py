"""Long traces at the defaults: how much eight branches share, and the memory that scoring and training take."""

import json
import random
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForTokenClassification

_PEAK = (
    "import resource, sys; from prmtrain.cli import main; code = main(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024); sys.exit(code)"
)
_WORDS = ("the", "sum", "of", "two", "odd", "numbers", "is", "even", "so", "we", "add", "them")
_STEP_TOKENS = 100


def run(arguments: Namespace, folder: Path) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(arguments.shape), folder / "model"
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=40_000, **shape)
    LlamaForTokenClassification(config).save_pretrained(model)
    tokenizer.save_pretrained(model)

    rows = _write(folder / "branches.jsonl", 8_000, branches=8)
    report = json.loads(_command("inspect", rows, "--model", model, "--json")[0])
    print(f"Eight branches on an 8,000-token prefix share {report['sharing_ratio']:.2f}x.\n")
    print("| Tokens in one trace | Peak GB, scoring | Peak GB, one step of training |\n|---|---|---|")
    for tokens in (200, 8_000, 16_000, 32_000):
        rows, out = _write(folder / f"{tokens}.jsonl", tokens), folder / f"run-{tokens}"
        scoring = _command("score", rows, "--model", model, "--output", folder / "scores.jsonl")[1]
        keys = (f"model.name_or_path={model}", f"data.train={rows}", f"train.output_dir={out}", "train.max_steps=1")
        (recipe := folder / "recipe.yaml").write_text("{}")
        training = _command("train", recipe, *keys)[1]
        print(f"| {tokens:,} | {scoring / 1e9:.2f} | {training / 1e9:.2f} |", flush=True)


def _write(path: Path, tokens: int, branches: int = 1) -> Path:
    """Write traces that share about so many tokens, and then differ in one step."""
    rng = random.Random(0)
    steps = [" ".join(rng.choices(_WORDS, k=_STEP_TOKENS - 1)) for _ in range(tokens // _STEP_TOKENS + branches)]
    shared, labels = steps[branches:], [True] * (len(steps) - branches)
    rows = ({"problem": "Q", "steps": [*shared, steps[at]], "labels": [*labels, at % 2 == 1]} for at in range(branches))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _command(*words: object) -> tuple[str, int]:
    """Run a command in a new process, and return its output and its peak memory in bytes."""
    done = subprocess.run([sys.executable, "-c", _PEAK, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak)
