"""Writing a finished run's model card, and uploading the model to the Hub."""

import glob
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCardData

from prmtrain.config.load import METRICS_FILE, RECIPE_FILE
from prmtrain.config.spec import SPEC_FILE, PRMSpec
from prmtrain.errors import InputError, counted, first_line
from prmtrain.model.lora import BASE_FOLDER
from prmtrain.runtime.files import open_output

logger = logging.getLogger(__name__)

_CARD = "README.md"
_SIGNATURE = "Trained with prmtrain"
# The folder may hold other things, and those stay private.
_UPLOADED = (
    *(_CARD, SPEC_FILE, RECIPE_FILE, METRICS_FILE, "config.json", "generation_config.json", "adapter_config.json"),
    *("model*.safetensors*", "adapter_model.safetensors", "modeling_*.py", "configuration_*.py", f"{BASE_FOLDER}/*"),
    *("tokenizer*", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)
_USAGE = """```python
from prmtrain import PRM

prm = PRM.from_pretrained("{repository}")
prm.score("What is 2+3*4?", ["3*4 = 12", "2+12 = 15"]).step_scores
```"""


def push(
    folder: Path, repository: str, revision: str | None, recipe: Mapping[str, Any], metrics: Mapping[str, Any]
) -> None:
    """Write the model card, and upload the model's files in `folder` to a repository that exists.

    `recipe` maps dotted keys to values. A README that the user wrote is kept, and serves as the card.
    """
    card = folder / _CARD
    if not card.exists() or _SIGNATURE.encode() in card.read_bytes():
        with open_output(card) as stream:
            stream.write(model_card(folder, repository, recipe, metrics))
    try:
        if revision is not None:
            HfApi().create_branch(repository, branch=revision, exist_ok=True)
        HfApi().upload_folder(
            repo_id=repository,
            folder_path=folder,
            revision=revision,
            allow_patterns=[glob.escape(path.relative_to(folder).as_posix()) for path in model_files(folder)],
            commit_message=f"Train for {counted(metrics['steps'], 'step')}",
        )
    except Exception as error:  # the client and its HTTP library share no base class
        raise InputError(
            f"the model is saved in {folder}, but was not pushed to {repository}: {first_line(error)} "
            "Run again with train.resume=true to push it."
        ) from error
    logger.info("Pushed to %s.", repository)


def model_files(folder: Path) -> list[Path]:
    """Return the files of a run's folder that are uploaded. Checkpoints, logs and rejected rows are not among them."""
    return [path for pattern in _UPLOADED for path in folder.glob(pattern) if path.is_file()]


def model_card(folder: Path, repository: str, recipe: Mapping[str, Any], metrics: Mapping[str, Any]) -> str:
    """Return the text of a model card, for a PRM or a tuned language model. It names no local folder."""
    spec = PRMSpec.load(folder / SPEC_FILE) if (folder / SPEC_FILE).exists() else None
    base, sources = recipe["model.name_or_path"], [source["path"] for source in recipe["data.train"]]
    header = ModelCardData(
        library_name="peft" if recipe.get("lora.r") else "transformers",
        base_model=base if _is_hub_id(base) else None,
        datasets=[*filter(_is_hub_id, sources)] or None,
        tags=["prmtrain", "process-reward-model" if spec else "sft"],
    )
    what, usage = "A language model tuned on worked solutions", ""
    if spec is not None:
        what = f"A process reward model: a {spec.head} head over the classes {', '.join(spec.classes)}"
        usage = (
            f"{_USAGE.format(repository=repository)}\n\nA step's score is the probability that it is correct, and a "
            f"solution's is their {spec.aggregate}. `{SPEC_FILE}` holds the template that the model reads.\n\n"
        )
    shown = {name: value for name, value in metrics.items() if name.startswith("eval_") and isinstance(value, float)}
    shown = {name: metrics[name] for name in ("steps", "problems", "labelled_steps") if name in metrics} | shown
    table = "".join(
        f"| `{name}` | {value:,.{4 if isinstance(value, float) else 0}f} |\n" for name, value in shown.items()
    )
    return (
        f"---\n{header.to_yaml()}\n---\n\n# {repository.rpartition('/')[2]}\n\n"
        f"{what}. {_SIGNATURE} from `{_public(base)}` on {', '.join(f'`{_public(path)}`' for path in sources)}; "
        f"`{RECIPE_FILE}` repeats the run. The licences of that model and that data apply.\n\n"
        f"{usage}| Measure | Value |\n|---|---|\n{table}\n"
        "Any `eval_` figure is from the run's own evaluation data and says nothing about other domains.\n"
    )


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and not any(mark in name for mark in "*~:") and not Path(name).exists()


def _public(name: str) -> str:
    """Return a Hub id as it is, and a local path without its folders."""
    return name if _is_hub_id(name) else Path(name).name
