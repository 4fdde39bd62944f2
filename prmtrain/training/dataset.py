"""A run's data: prepared on the first rank or taken from the cache, then sent to the others."""

import logging
from typing import Any

from transformers import PreTrainedTokenizerBase

from prmtrain import ranks
from prmtrain.config.recipe import Recipe
from prmtrain.config.spec import PRMSpec
from prmtrain.data.read import describe_counts
from prmtrain.encoding.encoder import Encoder
from prmtrain.errors import InputError
from prmtrain.training import cache
from prmtrain.training.corpus import Corpus, Listings, list_sources, overlapping_problems, read_corpora
from prmtrain.training.fingerprint import tokenizer_digest
from prmtrain.training.prepare import PackedCorpus, Prepared, pack_corpus, supervised_rows
from prmtrain.types import Layout

logger = logging.getLogger(__name__)


def prepare_data(recipe: Recipe, spec: PRMSpec, tokenizer: PreTrainedTokenizerBase, layout: Layout) -> Prepared:
    return ranks.on_main(lambda: _cached(recipe, spec, tokenizer, layout))


def _cached(recipe: Recipe, spec: PRMSpec, tokenizer: PreTrainedTokenizerBase, layout: Layout) -> Prepared:
    encoder = Encoder(tokenizer, spec)
    listings = list_sources(recipe.data.train, recipe.data.eval)
    settings: list[Any] = [
        recipe.model_dump(mode="json", include={"data": True, "packing": {"max_tokens"}, "prm": {"class_weights"}}),
        spec.model_dump(mode="json", include={"template", "classes"}),
        tokenizer_digest(tokenizer),
        layout,
    ]
    path = cache.entry([*listings[0], *listings[1]], settings) if recipe.data.cache else None
    if path is not None and (prepared := cache.load(path)) is not None:
        return prepared
    logger.info("Preparing the data.")
    with cache.recorded_warnings() as warnings:
        prepared = _prepare(recipe, encoder, listings, layout)
    if path is not None and path == cache.entry([*listings[0], *listings[1]], settings):  # no file changed meanwhile
        cache.store(path, prepared, warnings)
    return prepared


def _prepare(recipe: Recipe, encoder: Encoder, listings: Listings, layout: Layout) -> Prepared:
    def packed(corpus: Corpus, name: str) -> PackedCorpus:
        if not (rows := supervised_rows(corpus, encoder, recipe)):
            raise InputError(f"the {name} data has no supervised step ({describe_counts(corpus.counts)}).")
        return pack_corpus(corpus, rows, recipe, layout, keep_traces=name == "evaluation")

    corpus, held = read_corpora(recipe.data, listings)
    train = packed(corpus, "training")
    if not recipe.data.evaluates:
        return Prepared(train, None, 0)
    return Prepared(train, packed(held, "evaluation"), overlapping_problems(corpus.traces, held.traces))
