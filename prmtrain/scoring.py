"""`PRM`: a trained model that scores steps, through the same encoder and packs that trained it."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from prmtrain import ranks
from prmtrain.config.recipe import DEFAULT_MAX_TOKENS, DType, ModelFormat, OnInvalid, Recipe
from prmtrain.config.section import validate
from prmtrain.encoding.encoder import Encoder
from prmtrain.errors import InputError, brief, reject
from prmtrain.evaluation.steps import calibrated, step_scores
from prmtrain.model import cpu_linear
from prmtrain.model.architecture import is_causal, length_limit
from prmtrain.model.batch import make_batch
from prmtrain.model.check import Probe, checked_forward
from prmtrain.model.hardware import default_device, explaining_memory, prefers_bf16
from prmtrain.model.heads import class_probabilities
from prmtrain.model.published import ScoringSource
from prmtrain.packing.forest import depth_first_key, shared_length
from prmtrain.packing.plan import make_packs
from prmtrain.rewards import Reward, Splitter
from prmtrain.serving import Server
from prmtrain.types import AGGREGATES, Aggregate, EncodedTrace, Pack, ScoredTrace, Trace


class PRM:
    """A process reward model. Make one with `PRM.from_pretrained`."""

    def __init__(
        self, source: ScoringSource, settings: Recipe, device: torch.device | None, server: str | None = None
    ) -> None:
        self._spec = source.scoring_spec
        self._encoder = Encoder(source.tokenizer, self._spec)
        self._limit = length_limit(source.config, source.tokenizer)
        self._max_tokens = settings.packing.max_tokens or DEFAULT_MAX_TOKENS
        self._server = None if server is None else Server(server, self._spec)
        if self._server is not None:
            if not is_causal(source.config):
                raise InputError(f"{source.name} reads in both directions, so one pass cannot score all its steps.")
            return
        device = device or default_device()
        dtype = getattr(torch, settings.model.dtype or ("bfloat16" if prefers_bf16(device) else "float32"))
        kernel = settings.model.attn_implementation
        with explaining_memory("Set model.dtype=bfloat16, or float16 on an older GPU."):
            self._model = source.scoring_model(dtype=dtype, attn_implementation=kernel, device=device)
            self._model.to(device)
        cpu_linear.speed_up(self._model)
        packing, probe = settings.packing, Probe(source.tokenizer, agree=self._agree)
        self._forward = checked_forward(self._model, packing.layout, kernel=packing.kernel, probe=probe)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: DType | None = None,
        layout: Literal["tree", "rows"] | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        revision: str | None = None,
        attn_implementation: str | None = None,
        trust_remote_code: bool = False,
        format: ModelFormat | None = None,
        instruction: str | None = None,
        server: str | None = None,
    ) -> Self:
        """Load a PRM from a folder or the Hub. The arguments mean what the recipe keys of the same names mean.

        `format` names a published PRM's layout where it cannot be detected, and `instruction` is a FoVer model's task.
        With `server`, the address of a vLLM server that has this model, no weights are loaded.
        """
        sections = {
            "model": {"dtype": dtype, "attn_implementation": attn_implementation},
            "packing": {"layout": layout, "max_tokens": max_tokens},
        }
        settings = validate(Recipe, sections, "PRM.from_pretrained")
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        source = ScoringSource(os.fspath(name_or_path), format=format, instruction=instruction, **options)
        return cls(source, settings, None if device is None else torch.device(device), server)

    @property
    def aggregate(self) -> Aggregate:
        """How a solution's score is made of its steps' scores, unless a call says otherwise."""
        return self._spec.aggregate

    def reward_function(
        self,
        *,
        splitter: Splitter = "blank_line",
        aggregate: Aggregate | None = None,
        unscored: float | None = 0.0,
        problem_column: str | None = None,
    ) -> Reward:
        """A reward for TRL's `GRPOTrainer`. `unscored` is that of a completion that is empty or too long to read."""
        self.score_traces([], aggregate=aggregate)  # checks it
        score = partial(self.score_traces, aggregate=aggregate, on_invalid="skip")
        return Reward(score, splitter, unscored, problem_column)

    def score(self, problem: str, steps: Sequence[str], *, aggregate: Aggregate | None = None) -> ScoredTrace:
        """Score one solution. `aggregate` defaults to the one saved with the model."""
        return self.score_traces([Trace(problem, steps)], aggregate=aggregate)[0]

    def score_traces(
        self,
        traces: Iterable[Trace],
        *,
        aggregate: Aggregate | None = None,
        on_invalid: OnInvalid = "error",
        progress: bool = False,
    ) -> list[ScoredTrace]:
        """Score many solutions, in order, computing what they share once. Their labels are not read.

        A trace that is longer than the model can read is never cut: it is an error, or is logged and skipped.
        """
        aggregate = aggregate or self._spec.aggregate
        for name, value, choices in [
            ("aggregate", aggregate, AGGREGATES),
            ("on_invalid", on_invalid, get_args(OnInvalid)),
        ]:
            if value not in choices:
                raise InputError(f"{name} is {brief(value)}; choose from {', '.join(choices)}.")
        traces = list(traces)
        encoded = self._encoder.encode(traces)
        rows = [row for row in encoded if self._fits(traces[row.trace], row, on_invalid)]
        if not rows:
            return []
        probabilities = self._probabilities(traces, rows, progress)
        _tie_shared_steps(rows, probabilities)
        return [self._scored(traces[row.trace], probabilities[row.trace], aggregate) for row in rows]

    def _agree(self, fault: str | None) -> str | None:
        return fault

    def _fits(self, trace: Trace, row: EncodedTrace, on_invalid: OnInvalid) -> bool:
        if self._limit is None or len(row.input_ids) <= self._limit:
            return True
        reject(
            f"{_name(trace)}: the trace has {len(row.input_ids):,} tokens, but the model reads at most "
            f"{self._limit:,}, which is {int((row.ends <= self._limit).sum())} of its {len(trace.steps)} steps.",
            on_invalid,
            trace.to_dict(),
        )
        return False

    def _scored(self, trace: Trace, probabilities: NDArray[np.float64], aggregate: Aggregate) -> ScoredTrace:
        if not np.isfinite(probabilities).all():
            overflows = self._server is None and self._model.dtype == torch.float16
            raise InputError(f"{_name(trace)}: the model's output is not finite{' in float16' * overflows}.")
        probabilities = calibrated(probabilities, self._spec.score_neutral_as, self._spec.temperature)
        scores = step_scores(probabilities, self._spec.score_neutral_as).tolist()
        by_class = dict(zip(self._spec.classes, probabilities.T.tolist(), strict=True))
        return ScoredTrace(trace, scores, AGGREGATES[aggregate](scores), step_probabilities=by_class)

    def _probabilities(
        self, traces: list[Trace], encoded: list[EncodedTrace], progress: bool
    ) -> dict[int, NDArray[np.float64]]:
        if self._server is not None:
            return self._server.probabilities(encoded, progress)
        layout = self._forward.layout
        problems = (traces[row.trace].problem for row in encoded)
        packs = list(make_packs(encoded, problems, layout=layout, max_tokens=self._max_tokens))
        starts = np.cumsum([0, *(len(trace.steps) for trace in traces)])
        table = np.full((starts[-1], len(self._spec.classes)), np.nan)
        for pack, probabilities in zip(packs, self._run(packs, progress), strict=True):
            trace, step, marker = pack.owners.T
            table[starts[trace] + step] = probabilities[marker]
        return dict(enumerate(np.split(table, starts[1:])))

    @torch.inference_mode()
    @explaining_memory("Lower packing.max_tokens.")
    def _run(self, packs: list[Pack], progress: bool) -> list[NDArray[np.float64]]:
        """Each pack's class probabilities at its markers."""
        shown = tqdm(packs, desc="Scoring", unit="pack", disable=not progress)
        batches = (make_batch(pack, self._forward.layout).to(self._model.device) for pack in shown)
        return [class_probabilities(self._forward(self._model, batch), self._spec) for batch in batches]


class LaunchedPRM(PRM):
    """A PRM in every process of a launch. All score the same traces; each computes a share of the packs."""

    def __init__(self, source: ScoringSource, settings: Recipe) -> None:
        ranks.join(device := ranks.own_device())
        super().__init__(source, settings, device)

    def _agree(self, fault: str | None) -> str | None:
        return ranks.first_fault(fault)

    def _run(self, packs: list[Pack], progress: bool) -> list[NDArray[np.float64]]:
        own = sorted(range(len(packs)), key=lambda at: -len(packs[at].input_ids))[ranks.index() :: ranks.count()]
        results = super()._run([packs[at] for at in own], progress and ranks.index() == 0)
        by_pack = {at: result for share in ranks.gather(list(zip(own, results, strict=True))) for at, result in share}
        return [by_pack[at] for at in range(len(packs))]


def _tie_shared_steps(rows: list[EncodedTrace], probabilities: dict[int, NDArray[np.float64]]) -> None:
    """A step that several packs compute gets one of their results. Else rounding would break the ties between
    solutions that share their worst step, and a ranking would depend on the packs."""
    for before, row in pairwise(sorted(rows, key=lambda row: depth_first_key(row.input_ids))):
        shared = shared_length(before.input_ids, row.input_ids)
        count = min((before.ends <= shared).sum(), (row.ends <= shared).sum())
        alike = (before.ends[:count] == row.ends[:count]) & (before.markers[:count] == row.markers[:count])
        same = np.flatnonzero(alike)
        probabilities[row.trace][same] = probabilities[before.trace][same]


def _name(trace: Trace) -> str:
    return trace.origin or f"the trace for {brief(trace.problem)}"
