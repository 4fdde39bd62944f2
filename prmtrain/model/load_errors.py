"""Explaining why a model cannot be loaded, and what to do about it.

transformers wraps most causes in one kind of error, so they are found in the chain of exceptions and in the files.
"""

from collections.abc import Iterator
from pathlib import Path
from pickle import UnpicklingError

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from prmtrain.errors import first_line
from prmtrain.runtime.files import LFS_POINTER

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_WEIGHTS = ("*.safetensors*", "pytorch_model*.bin*")
_FILES = {"model": ("*config.json",), "tokenizer": ("tokenizer*", "vocab*", "merges*", "*.model", "*.tiktoken")}


def explain(error: Exception, part: str, name: str, folder: Path, revision: str | None) -> str:
    """Return the message for an error in loading one `part` of a model, such as its tokenizer.

    `name` is what the user gave, and `folder` is that name as a path, which does not exist for a model on the Hub.
    """
    start, local = f"cannot load the {part} of {name}", folder.is_dir()
    if not local and (cause := next(filter(None, (_hub_fault(each, revision) for each in _chain(error))), None)):
        return f"{start}: {cause}"
    if pointer := _lfs_pointer(folder if local else _snapshot(name, revision), part):
        if local:
            return f"{pointer} is a Git LFS pointer. Fetch the model with `git lfs pull`."
        return f"{start}: its {pointer.name} on the Hub is a Git LFS pointer. Ask its owner to upload the file itself."
    if any(isinstance(each, UnpicklingError) for each in _chain(error)):
        return f"{start}: its pickle is damaged, or holds more than tensors and could run code. Use safetensors."
    if "trust_remote_code=True" in str(error):
        return (
            f"{start}: it needs code of its own. Read that code, and if you trust it set model.trust_remote_code=true. "
            "To use such a model as a policy, serve it."
        )
    if local:
        return f"{start}: {first_line(error)}"
    offline = " HF_HUB_OFFLINE is set, so the cache may lack a file." if constants.is_offline_mode() else ""
    return f"{start} from the Hub (no local folder has that name): {first_line(error)}{offline}"


def _hub_fault(error: BaseException, revision: str | None) -> str | None:
    """Return the cause and the remedy if this is one of the Hub's errors, and otherwise None."""
    if isinstance(error, GatedRepoError):
        return f"it is gated. Ask for access on its page on the Hub, then {_LOG_IN}."
    if isinstance(error, RepositoryNotFoundError):
        return f"no folder and no model on the Hub has that name. Check it; for a private model, {_LOG_IN}."
    if isinstance(error, RevisionNotFoundError):
        return f"it has no branch, tag or commit {revision!r}. Correct model.revision."
    if _is_refusal(error):
        return f"the Hub refuses your token. With one that may read this model, {_LOG_IN}."
    if isinstance(error, LocalEntryNotFoundError) and not _is_refusal(error.__cause__):
        offline = constants.is_offline_mode()
        why = "HF_HUB_OFFLINE is set. Unset it" if offline else "the Hub cannot be reached. Check the network"
        return (
            f"no folder has that name, it is not all in the cache, and {why}, "
            "or fetch the model elsewhere with `hf download --local-dir` and give that folder."
        )
    return None


def _is_refusal(error: BaseException | None) -> bool:
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and then its causes."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _snapshot(name: str, revision: str | None) -> Path | None:
    """Return the folder in which a Hub model is cached, or None."""
    try:
        found = [try_to_load_from_cache(name, f"{kind}config.json", revision=revision) for kind in ("", "adapter_")]
    except ValueError:  # it is no Hub id
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _lfs_pointer(folder: Path | None, part: str) -> Path | None:
    """Return a file of this part that is only a Git LFS pointer, or None. A clone may lack other parts."""
    files = [file for pattern in _FILES.get(part, _WEIGHTS) for file in sorted(folder.glob(pattern))] if folder else []
    small = (file for file in files if file.is_file() and file.stat().st_size < 1024)
    return next((file for file in small if file.read_bytes().startswith(LFS_POINTER)), None)
