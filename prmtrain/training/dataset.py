"""A run's data: prepared on the first rank or taken from the cache, and read from disk a pack at a time."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from transformers import PreTrainedTokenizerBase

from prmtrain import ranks
from prmtrain.config.recipe import Recipe
from prmtrain.config.spec import PRMSpec
from prmtrain.data.read import describe_counts
from prmtrain.encoding.encoder import Encoder
from prmtrain.errors import InputError
from prmtrain.training import archive, cache
from prmtrain.training.corpus import Corpus, Listings, list_sources, overlapping_problems, read_corpora
from prmtrain.training.defaults import batch_request, choose_packing
from prmtrain.training.fingerprint import tokenizer_digest
from prmtrain.training.prepare import Prepared, Supervised, pack_corpus, supervise
from prmtrain.types import Layout

logger = logging.getLogger(__name__)


def prepare_data(
    recipe: Recipe, spec: PRMSpec, tokenizer: PreTrainedTokenizerBase, layout: Layout, *, fill: bool = True
) -> Prepared:
    hit = False

    def open_on_main() -> IO[bytes]:
        nonlocal hit
        stream, hit = _cached(recipe, spec, tokenizer, layout, fill)
        return stream

    prepared, warnings = archive.read(ranks.file_from_main(open_on_main))
    if hit:
        cache.repeat(warnings)
    return prepared


def _cached(
    recipe: Recipe, spec: PRMSpec, tokenizer: PreTrainedTokenizerBase, layout: Layout, fill: bool
) -> tuple[IO[bytes], bool]:
    encoder = Encoder(tokenizer, spec)
    listings = list_sources(recipe.data.train, recipe.data.eval)
    settings: list[Any] = [
        recipe.model_dump(mode="json", include={"data": True, "prm": {"class_weights"}}),
        batch_request(recipe),
        spec.model_dump(mode="json", include={"template", "classes"}),
        tokenizer_digest(tokenizer),
        layout,
        fill,
    ]
    path = cache.entry([*listings[0], *listings[1]], settings) if recipe.data.cache else None
    if path is not None and (stream := cache.load(path)) is not None:
        return stream, True
    logger.info("Preparing the data.")
    with cache.recorded_warnings() as warnings, _older_objects_frozen():
        prepared = _prepare(recipe, encoder, listings, layout, fill)
    if path is not None and path != cache.entry([*listings[0], *listings[1]], settings):  # a file changed meanwhile
        path = None
    return cache.store(path, prepared, warnings), False


def _prepare(recipe: Recipe, encoder: Encoder, listings: Listings, layout: Layout, fill: bool) -> Prepared:
    def supervised(corpus: Corpus, name: str) -> Supervised:
        if not (data := supervise(corpus, encoder, recipe)).rows:
            raise InputError(f"the {name} data has no supervised step ({describe_counts(corpus.counts)}).")
        return data

    corpus, held = read_corpora(recipe.data, listings)
    data = supervised(corpus, "training")
    packing = choose_packing(recipe, data.rows, data.problems, data.labels.total(), layout)
    train = pack_corpus(corpus, data, packing, layout, seed=recipe.data.seed, fill=fill)
    if not recipe.data.evaluates:
        return Prepared(train, None, 0)
    problems, data = data.problem_keys, supervised(held, "evaluation")
    held_out = pack_corpus(held, data, packing, layout, seed=recipe.data.seed, fill=False)
    return Prepared(train, held_out, overlapping_problems(problems, data.problem_keys))


@contextmanager
def _older_objects_frozen() -> Iterator[None]:
    """Else the collector walks all of torch and transformers again for every few batches of traces."""
    with ExitStack() as stack:
        if gc.get_freeze_count() < 1000:  # more are the caller's doing, which we must not undo
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
