"""One reader per row format."""

from prmtrain.data.formats.base import Reader
from prmtrain.data.formats.benchmarks import BigBenchMistakeReader, PRMBenchReader
from prmtrain.data.formats.conversations import FoVerConversationReader, RLHFlowReader
from prmtrain.data.formats.marked import OpenRLHFReader, OpenRReader
from prmtrain.data.formats.math_shepherd import MathShepherdReader
from prmtrain.data.formats.monte_carlo import NestedReader, PrefixReader
from prmtrain.data.formats.prm800k import CandidateReader, FlatReader, RawReader
from prmtrain.data.formats.samples import (
    GSM8KSolutionsReader,
    PRM800KScoredReader,
    QwenSamplesReader,
    SearchAndLearnReader,
)
from prmtrain.data.formats.stepwise import FoVerReader, ProcessBenchReader, TraceReader, TRLReader

# Of formats that fit a row equally well, the first listed wins.
READERS: dict[str, type[Reader]] = {
    "trace": TraceReader,
    "processbench": ProcessBenchReader,
    "fover": FoVerReader,
    "trl": TRLReader,
    "prm800k": RawReader,
    "prm800k_candidates": CandidateReader,
    "math_shepherd": MathShepherdReader,
    "bigbench_mistake": BigBenchMistakeReader,
    "prmbench": PRMBenchReader,
    "search_and_learn": SearchAndLearnReader,
    "qwen_samples": QwenSamplesReader,
    "gsm8k_solutions": GSM8KSolutionsReader,
    "prm800k_scored": PRM800KScoredReader,
    "prm800k_flat": FlatReader,
    "openr": OpenRReader,
    "openrlhf": OpenRLHFReader,
    "rlhflow": RLHFlowReader,
    "fover_conversation": FoVerConversationReader,
    "math_aps": PrefixReader,
    "math_aps_tree": NestedReader,
}
