"""Loading a model's parts from a folder or the Hub. Weights that are missing are an error, except for a new head."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import nn
from transformers import (
    AddedToken,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.modeling_utils import set_zero3_state

from prmtrain.config.spec import SPEC_FILE, PRMSpec
from prmtrain.errors import InputError, brief
from prmtrain.files import user_path, weights_digest
from prmtrain.model import demo, faults, lora
from prmtrain.model.architecture import first_layers
from prmtrain.model.heads import head_modules, keep_logits_exact, prior_logits

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_DROPOUT_KEY = re.compile(r"dropout|pdrop|layerdrop")


class ModelSource:
    """A model or an adapter, in a folder or on the Hub, or the demonstration model. Parts are loaded on demand.

    With `layers`, it is the model's first layers alone.
    """

    def __init__(
        self, name: str, *, revision: str | None = None, trust_remote_code: bool = False, layers: int | None = None
    ) -> None:
        self.name, self._layers = name, layers
        self._folder = user_path(name)
        self._location = str(self._folder) if self._folder.is_dir() else name
        self._revision = revision
        self._unreached: LocalEntryNotFoundError | None = None  # of the last file that the Hub was not there to find
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        if self._folder.is_dir():
            if not any((self._folder / file).is_file() for file in ("config.json", lora.CONFIG_FILE)):
                raise InputError(f"{name} holds no model: it has no config.json.")
        elif "://" in name:  # it is not repeated, since it may hold a secret
            raise InputError("a model is a folder or a Hub id such as owner/name, not an address.")
        elif name != demo.NAME and (not _HUB_ID.fullmatch(name) or self._folder.exists()):
            raise InputError(f"{name} is neither a model folder nor a Hub id.")

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not self.is_cut:
            return self._stored_config
        if self.adapter is not None:
            raise InputError(
                f"{self.name} is an adapter, whose layers are fixed. Export it first, or unset model.layers."
            )
        return first_layers(self._stored_config, cast(int, self._layers))

    @property
    def is_cut(self) -> bool:
        return self._layers not in (None, getattr(self._stored_config.get_text_config(), "num_hidden_layers", None))

    @cached_property
    def _stored_config(self) -> PreTrainedConfig:
        if self.name == demo.NAME:
            return demo.demo_config()
        if self.base is not None:
            return self.base.config
        with self._loading("model"):
            config: PreTrainedConfig = AutoConfig.from_pretrained(self._location, **self._options)
        return config

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.name == demo.NAME:
            return demo.demo_tokenizer()
        config = self.config
        with self._loading("tokenizer"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(self._location, **self._options)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers builds from no files
            raise InputError(f"{self.name} has no tokenizer files.")
        if tokenizer.vocab_size > (size := config.get_text_config().vocab_size):
            raise InputError(f"{self.name}: the tokenizer has {tokenizer.vocab_size} tokens, the model only {size}.")
        # An added token that the model has no row for is read as ordinary text in a step, as special tokens are.
        added = tokenizer.added_tokens_decoder.items()
        if rowless := [token.content for at, token in added if at >= size and not token.special]:
            tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in rowless], True)
        return tokenizer

    @cached_property
    def spec(self) -> PRMSpec | None:
        """The `prm.json` of a trained PRM; None for a base model."""
        if not self._folder.is_dir():
            _ = self.config  # so that a model that cannot be reached is not taken for a base model
        return PRMSpec.load(path) if (path := self._file(SPEC_FILE)) else None

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The configuration of a LoRA adapter; None for a whole model."""
        path = self._file(lora.CONFIG_FILE)
        if path is None or self._file("config.json"):
            return None
        if self._file(SPEC_FILE) is None:
            raise InputError(f"{self.name} is an adapter but not a PRM. Merge it into its base model first.")
        return lora.read_config(path)

    @property
    def address(self) -> tuple[str, str | None]:
        """A name and a revision by which the same weights are found from any working directory, and later."""
        if self._folder.is_dir():
            return str(self._folder.resolve()), None
        cached = self._file("config.json") or self._file(lora.CONFIG_FILE)  # in a folder named after its commit
        return self.name, cached.parent.name if cached else self._revision

    @property
    def identity(self) -> str:
        """What tells this model from another, even after its folder is moved: a sample of its weights, or its name."""
        return weights_digest(self._folder) if self._folder.is_dir() else self.name

    def model(
        self,
        spec: PRMSpec | None,
        *,
        dtype: torch.dtype,
        attn_implementation: str | None = None,
        dropout: bool = False,
        seed: int = 0,
        prior: Sequence[float] | None = None,
        device: torch.device | None = None,
        trainable: bool = False,
        dequantise: bool = False,
    ) -> PreTrainedModel:
        """The stock model for the spec's head, or a language model, inside its adapter if it has one.

        A new head starts at `prior`, each class's share of the labels; without one, `seed` draws it. The weights go
        straight to `device`, so that the ranks of a node do not each hold a copy in the host's memory.
        """
        options: dict[str, Any] = {"dtype": dtype, "attn_implementation": attn_implementation}
        if device is not None and device.type != "cpu":
            options["device_map"] = {"": device}
        if spec is not None and spec.base_in_4bit:
            options |= lora.four_bit_options(self.outline(spec), dtype, device or torch.device("cpu"))
        if self.base is None:
            return self._whole_model(spec, dropout, seed, options, prior=prior)
        if (weights := self._file(lora.WEIGHTS_FILE)) is None:
            with self._loading("adapter"):
                raise self._missing(f"it has no {lora.WEIGHTS_FILE}.")
        base = self.base._whole_model(spec, dropout, seed, options, quiet=True)
        if dequantise and spec is not None and spec.base_in_4bit:  # merged into 4 bits, the adapter would be rounded
            base = base.dequantize(dtype)
        with self._loading("adapter"):
            return lora.load_adapter(base, weights.parent, trainable=trainable)

    def outline(self, spec: PRMSpec | None) -> PreTrainedModel:
        """The model's shapes, with no weights and no adapter."""
        with self._loading("model"), torch.device("meta"), set_zero3_state():  # else ZeRO-3 would try to shard it
            config, remote = _config_for(self.config, spec, dropout=False), self._options["trust_remote_code"]
            # The configuration may name a kernel on the Hub.
            model = _auto_class(spec).from_config(config, attn_implementation=None, trust_remote_code=remote)
        return cast(PreTrainedModel, model)

    def _whole_model(
        self,
        spec: PRMSpec | None,
        dropout: bool,
        seed: int,
        options: dict[str, Any],
        *,
        prior: Sequence[float] | None = None,
        quiet: bool = False,
    ) -> PreTrainedModel:
        config, auto = _config_for(self.config, spec, dropout), _auto_class(spec)
        if skipped := (getattr(config, "quantization_config", None) or {}).get("llm_int8_skip_modules"):
            skipped += [name for name in head_modules(self.outline(spec)) if name not in skipped]  # it replaces ours
        if "/" in (kernel := options["attn_implementation"] or "") and not self._options["trust_remote_code"]:
            raise InputError(
                f"model.attn_implementation={kernel} is code from the Hub. To run it, set model.trust_remote_code=true."
            )
        with self._loading("weights"), _without_load_report():
            model, faulty = self._weights(auto, config, seed, options)
        if spec is not None and self.spec is None and auto is AutoModelForTokenClassification:
            if not quiet:
                logger.info("Adding a new head." if faulty else "Keeping the model's own token classifier as the head.")
            head = {key for key in faulty if not key.startswith(f"{model.base_model_prefix}.")}
            _start_head(model, head, seed, None if prior is None else prior_logits(prior, spec))
            faulty = [key for key in faulty if key not in head]
        if faulty:
            raise InputError(
                f"{self.name} does not fit {f'a {spec.head} head on ' if spec else ''}{type(model).__name__}: "
                f"the weights {brief(faulty)} are missing or have another shape."
            )
        lora.keep_trainable_layout(model)
        if spec is not None:
            keep_logits_exact(model, spec)
        return model

    def _weights(
        self, auto: Any, config: PreTrainedConfig, seed: int, options: dict[str, Any]
    ) -> tuple[PreTrainedModel, list[str]]:
        """The model, and the names of the weights that were not found for it."""
        if self.name == demo.NAME:
            unset_hf_deepspeed_config()  # drawn in shards, the weights would depend on the number of ranks
            torch.manual_seed(seed)
            model = auto.from_config(config, **{key: options[key] for key in ("dtype", "attn_implementation")}).eval()
            return model, ["score.weight"] if auto is AutoModelForTokenClassification else []
        model, report = auto.from_pretrained(
            self._location,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # the caller reports them, in our own words
            use_kernels=False,  # else layers are swapped for code from the Hub, after our start-up check
            **options,
            **self._options,
        )
        return model, sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})

    @cached_property
    def base(self) -> "ModelSource | None":
        if self.adapter is None:
            return None
        name, beside = self.adapter["base_model_name_or_path"], self._folder / lora.BASE_FOLDER
        if not Path(name).exists() and Path(name).name == beside.name and beside.is_dir():  # the run has been moved
            name = str(beside)
        try:
            remote = self._options["trust_remote_code"]
            base = ModelSource(name, revision=self.adapter.get("revision"), trust_remote_code=remote)
            if base._file("config.json") is None:
                if base._unreached is not None:
                    with base._loading("model"):
                        raise base._unreached
                raise InputError(f"{name} holds no whole model.")
        except InputError as error:
            raise InputError(
                f"{self.name} is an adapter and needs its base model, but {error} "
                f"If it has moved, correct base_model_name_or_path in {lora.CONFIG_FILE}."
            ) from error
        return base

    def _file(self, name: str) -> Path | None:
        if self.name == demo.NAME:
            return None
        if self._folder.is_dir():
            return self._folder / name if (self._folder / name).is_file() else None
        with self._loading("model"):
            try:
                return Path(hf_hub_download(self.name, name, revision=self._revision))
            except EntryNotFoundError as error:  # offline, a file that is not in the cache is taken not to exist
                self._unreached = error if isinstance(error, LocalEntryNotFoundError) else None
                return None

    def _missing(self, what: str) -> Exception:
        """To raise, within `_loading`, for a file that `_file` has just failed to find."""
        return self._unreached or OSError(what)

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a damaged file raises anything, in tokenizers even a bare Exception
            raise InputError(faults.explain(error, part, self.name, self._folder, self._revision)) from error


def _auto_class(spec: PRMSpec | None) -> Any:
    return AutoModelForCausalLM if spec is None or spec.head == "label_token" else AutoModelForTokenClassification


@torch.no_grad()
def _start_head(model: PreTrainedModel, keys: set[str], seed: int, logits: torch.Tensor | None) -> None:
    """Give the new linear layers their first weights, which depend on no device, dtype or sharding.

    With `logits`, the last layer gives those whatever it reads. Real hidden states are so large that a drawn one would
    start at several times the loss of guessing the prior, and its first gradients would damage the backbone.
    """
    new = [part for name, part in model.named_modules() if isinstance(part, nn.Linear) and f"{name}.weight" in keys]
    for place, layer in enumerate(new):
        twin = nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, "meta", torch.float32)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + place)
            model._init_weights(twin.to_empty(device="cpu"))
        if logits is not None and layer is new[-1]:
            twin.weight.zero_()
            if twin.bias is not None:
                twin.bias.copy_(logits)
        with _gathered(layer):
            for own, drawn in zip(layer.parameters(), twin.parameters(), strict=True):
                own.copy_(drawn)


def _gathered(layer: nn.Linear) -> Any:
    if not hasattr(layer.weight, "ds_id"):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=0)


def _config_for(base: PreTrainedConfig, spec: PRMSpec | None, dropout: bool) -> PreTrainedConfig:
    config = copy.deepcopy(base)
    if spec is not None and spec.head != "label_token":
        labels = dict(enumerate(["correct"] if spec.head == "scalar" else spec.classes))
        config.id2label, config.label2id = labels, {name: index for index, name in labels.items()}
    if not dropout:  # traces that share a token would share its dropout too
        for part in (config, config.get_text_config()):
            for key, value in list(vars(part).items()):
                if _DROPOUT_KEY.search(key) and isinstance(value, float):
                    setattr(part, key, 0.0)
        config.classifier_dropout = 0.0  # 0.1 when absent
    return config


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers warns at length about a new head, which is expected; anything else becomes an error of ours."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
