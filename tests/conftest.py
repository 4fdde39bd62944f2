import functools
import gc
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from transformers import AutoTokenizer

from prmtrain.cli import main
from tests.support import ROOT, tiny
from tests.support.vllm_server import serve  # noqa: F401 - a fixture

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    slow = ["distributed", "sweep", "resume", "recipes", "quickstart", "search_recipes", "export", "cache"]
    places = {f"test_{name}.py": place for place, name in enumerate(slow)}
    items.sort(key=lambda item: places.get(item.path.name, len(slow)))


def pytest_collection_finish():
    """Trainer collects garbage in every run, and walking the imported libraries outlasts a tiny model's steps."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Nothing is written to the user's home, and nothing is reported."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # so that child processes find `tests.support`
        for name in ("PRMTRAIN_CACHE", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(folder))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PRMTRAIN_TEST_DATA")
    if not folder:
        pytest.skip("PRMTRAIN_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def smollm2_tokenizer():
    try:
        return AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    except OSError:
        pytest.skip(f"{tiny.SMOLLM2} cannot be downloaded")


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """The folder of a tiny random language model of the given family."""
    return functools.cache(lambda family: tiny.save_base_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.branching_rows())


@pytest.fixture(scope="session")
def trained(tmp_path_factory, base_model, rows_file):
    """The folder of a PRM trained for two steps with the given overrides."""

    @functools.cache
    def train(*overrides, family="llama"):
        folder = tmp_path_factory.mktemp("prm")
        assert main(["train", *_short_run(base_model(family), rows_file, folder), *overrides]) == 0
        return folder

    return train


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def train(cli, base_model, rows_file, tmp_path):
    """Run `prmtrain train` for two steps on a tiny Llama; later overrides win."""

    def run(*overrides, name="run"):
        folder = tmp_path / name
        result = cli("train", *_short_run(base_model("llama"), rows_file, folder), *overrides)
        result.folder = folder
        result.metrics = json.loads((folder / "metrics.json").read_text()) if result.code == 0 else None
        return result

    return run


@pytest.fixture
def evaluate(cli, tmp_path):
    """Run `prmtrain eval` on files, or on lists of rows. `at` looks up a dotted path under `performance`."""

    def run(*arguments, name="report"):
        words = [
            tiny.write_jsonl(tmp_path / f"rows{at}.jsonl", w) if isinstance(w, list) else w
            for at, w in enumerate(arguments)
        ]
        result = cli("eval", "--resamples", 50, *words, "--output-dir", tmp_path / name)
        result.folder = tmp_path / name
        if result.code == 0:
            result.json = json.loads((result.folder / "performance.json").read_text())
            result.at = lambda path: functools.reduce(dict.__getitem__, path.split("."), result.json["performance"])
        return result

    return run


def _short_run(model, rows, folder):
    return [
        f"model.name_or_path={model}",
        f"data.train={rows}",
        f"train.output_dir={folder}",
        "train.max_steps=2",
        "train.learning_rate=1e-3",
    ]
