"""The recipe's schema. A key left at None is settled later, from the data, the model or the hardware."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from prmtrain.config.registry import FORMATS, FROM_PYTHON, HEADS, OBJECTIVES
from prmtrain.config.section import Section
from prmtrain.config.spec import LabelTokens, Side, Template
from prmtrain.config.yaml_text import Spelt
from prmtrain.types import Aggregate, Kernel

DEFAULT_MAX_LENGTH = 2048
DEFAULT_MAX_TOKENS = 2048

TemplateName = Literal["plain", "babelscape", "qwen", "fover"]
FormatName = Annotated[str, AfterValidator(FORMATS.checked), FORMATS]
HeadName = Annotated[str, AfterValidator(HEADS.checked), HEADS]
LossName = Annotated[
    str, AfterValidator(lambda name: name if name.startswith(FROM_PYTHON) else OBJECTIVES.checked(name)), OBJECTIVES
]
ModelFormat = Literal["qwen", "skywork", "math-shepherd", "rlhflow", "fover", "babelscape", "trl", "judge"]
NeutralPolicy = Literal["positive", "negative", "ignore", "class"]
ZeroMeans = Literal["wrong", "neutral"]
OnInvalid = Literal["error", "skip"]
DType = Literal["float32", "bfloat16", "float16"]
KeepOrDrop = Literal["keep", "drop"]


class BaseModelSection(Section):
    name_or_path: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    layers: PositiveInt | None = None
    dtype: DType | None = None
    attn_implementation: str | None = None
    dropout: bool = False


class ModelSection(BaseModelSection):
    load_in_4bit: bool | None = None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


ModuleNames = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class LoraSection(Section):
    r: PositiveInt | None = None
    alpha: PositiveFloat | None = None
    dropout: float = Field(default=0.0, ge=0, lt=1)
    target_modules: ModuleNames = Field(default=("all-linear",), min_length=1)
    modules_to_save: ModuleNames = ()
    use_rslora: bool = False

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.r is None and self.model_dump(exclude_defaults=True):
            raise ValueError("these keys have no effect without lora.r, the rank that switches LoRA on.")
        return self


class ClassWeights(Section):
    wrong: PositiveFloat = 1.0
    correct: PositiveFloat = 1.0
    neutral: PositiveFloat = 1.0


class PRMSection(Section):
    head: HeadName | None = None
    loss: LossName | None = None
    template: (
        Annotated[
            Annotated[TemplateName, Tag("<name>")] | Annotated[Template, Tag("<own>")],
            Discriminator(lambda value: "<name>" if isinstance(value, str) else "<own>"),
        ]
        | None
    ) = None
    marker: str | None = Field(default=None, min_length=1)
    label_tokens: LabelTokens | None = None
    class_weights: ClassWeights = ClassWeights()
    score_neutral_as: Side | None = None
    aggregate: Aggregate | None = None


def _unescaped(text: str) -> str:
    """A shell, and YAML without double quotes, leave `\\n` as two characters."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


class Source(Section):
    path: str = Field(min_length=1)
    weight: PositiveFloat = 1.0
    format: FormatName | None = None
    split: str | None = None
    subset: str | None = None
    data_files: str | None = None
    revision: str | None = None
    columns: dict[str, str] | None = None
    step_separator: Annotated[str, Field(min_length=1), AfterValidator(_unescaped)] | None = None
    zero_means: ZeroMeans | None = None


class InMemory(Source):
    """Rows that were passed from Python. A saved recipe has only the `path`, which names them in messages."""

    path: str = "<memory>"
    rows: Any = Field(repr=False)


def _as_sources(value: Any) -> Any:
    """A source may be written as its path alone, and a list of one as its item."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return [{"path": os.fspath(item)} if isinstance(item, str | os.PathLike) else item for item in items]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_sources)]


class PRM800KOptions(Section):
    quality_control: KeepOrDrop = "drop"
    screening: KeepOrDrop = "drop"
    bad_problem: KeepOrDrop = "drop"
    give_up: KeepOrDrop = "keep"
    flagged: KeepOrDrop = "keep"
    unrated_tail: KeepOrDrop = "drop"


class BaseDataSection(Section):
    train: Sources = ()
    eval: Sources = ()
    eval_fraction: float = Field(default=0.0, ge=0, lt=1)
    seed: int = Field(default=0, ge=0)
    max_length: PositiveInt | None = None
    on_invalid: OnInvalid = "error"

    @property
    def evaluates(self) -> bool:
        return bool(self.eval or self.eval_fraction)


class DataSection(BaseDataSection):
    neutral: NeutralPolicy | None = None
    last_step_only: bool = False
    balance_last_step: bool = False
    outcome_only: bool = False
    on_overlong: Literal["cut", "drop"] = "cut"
    prm800k: PRM800KOptions = PRM800KOptions()
    cache: bool = True


class PackingSection(Section):
    layout: Literal["tree", "rows"] | None = None
    max_tokens: PositiveInt | None = None
    branch_tokens: PositiveInt | None = None
    kernel: Literal["auto"] | Kernel = "auto"


_NAMES = ("run_name", "project", "hub_model_id", "hub_revision")


class BaseTrainSection(Section):
    """Other keys go to `TrainingArguments`, and are checked against it when it is built."""

    model_config = ConfigDict(extra="allow")
    BATCH_KEY: ClassVar[str]

    output_dir: str = Field(default="runs/prm", min_length=1)
    learning_rate: NonNegativeFloat | None = None
    num_train_epochs: NonNegativeFloat | None = None
    max_steps: int = Field(default=-1, ge=-1)
    seed: int = Field(default=42, ge=0, lt=2**32)
    resume: bool = False
    early_stopping_patience: PositiveInt | None = None
    early_stopping_threshold: NonNegativeFloat = 0.0

    @model_validator(mode="before")
    @classmethod
    def _names_as_typed(cls, values: Any) -> Any:
        """A run is often named after its learning rate or its date."""
        if not isinstance(values, dict):
            return values
        return values | {key: values[key].spelling for key in _NAMES if isinstance(values.get(key), Spelt)}

    def batch(self) -> tuple[int, int]:
        """The items in an optimiser step, and the most in one forward pass."""
        raise NotImplementedError


class TrainSection(BaseTrainSection):
    BATCH_KEY = "train.packs_per_step"

    labels_per_step: PositiveInt | None = None
    packs_per_step: PositiveInt | None = None
    packs_per_pass: PositiveInt | None = None
    head_warmup_steps: NonNegativeInt = 0

    def batch(self) -> tuple[int, int]:
        return self.packs_per_step or 1, self.packs_per_pass or 1


class Recipe(Section):
    format_version: Literal[1] = 1
    model: ModelSection = ModelSection()
    lora: LoraSection = LoraSection()
    prm: PRMSection = PRMSection()
    data: DataSection = DataSection()
    packing: PackingSection = PackingSection()
    train: TrainSection = TrainSection()

    def with_keys(self, section: str, **values: Any) -> Self:
        """Return a copy in which a section has these values. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


class SFTDataSection(BaseDataSection):
    chat: bool = False


class SFTTrainSection(BaseTrainSection):
    BATCH_KEY = "train.rows_per_step"

    output_dir: str = Field(default="runs/sft", min_length=1)
    learning_rate: NonNegativeFloat = 1e-5
    num_train_epochs: NonNegativeFloat = 1.0
    rows_per_step: PositiveInt = 32
    rows_per_pass: PositiveInt = 4

    def batch(self) -> tuple[int, int]:
        return self.rows_per_step, self.rows_per_pass


class SFTRecipe(Section):
    format_version: Literal[1] = 1
    model: BaseModelSection = BaseModelSection()
    data: SFTDataSection = SFTDataSection()
    train: SFTTrainSection = SFTTrainSection()
