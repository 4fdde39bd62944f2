"""A dry run of the data path: everything that training does before it loads the weights."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from prmtrain.config.recipe import Recipe
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.architecture import choose_layout
from prmtrain.training.corpus import read_corpora
from prmtrain.training.prepare import pack_corpus, supervise
from prmtrain.training.report import describe_data
from prmtrain.training.resolve import model_source, resolve
from prmtrain.types import EncodedTrace, Trace


def inspect_data(recipe: Recipe) -> dict[str, Any]:
    source = model_source(recipe.model)
    recipe, spec = resolve(recipe, source)
    layout = choose_layout(source.config, recipe.packing.layout, recipe.model.attn_implementation)
    corpus, _ = read_corpora(recipe.data)
    data = supervise(corpus, Encoder(source.tokenizer, spec), recipe)
    shown = next((row for row in data.rows if len(row.steps) > 1), data.rows[0] if data.rows else None)
    return {
        **pack_corpus(corpus, data, recipe, layout, fill=True).summary,
        "max_tokens": recipe.packing.max_tokens,
        "max_length": recipe.data.max_length,
        "example": shown and _example(corpus.traces[shown.trace], shown, source.tokenizer),
    }


def describe_inspection(report: dict[str, Any]) -> str:
    limits = f"packs of {report['max_tokens']:,} tokens, paths of at most {report['max_length']:,}"
    lines = [f"With {limits}:", describe_data(report), ""]
    if (example := report["example"]) is None:
        return "\n".join([*lines, "No step is supervised, so this data can be scored but not trained on."])
    lines += [f"Trace {example['id']} as the model reads it; <<...>> follows each supervised token:", ""]
    return "\n".join([*lines, example["annotated"]])


def _example(trace: Trace, row: EncodedTrace, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    ids = row.input_ids.tolist()
    text = str(tokenizer.decode(ids))
    supervised = [
        {"step": step, "position": at, "token": tokenizer.convert_ids_to_tokens(ids[at]), "label": trace.labels[step]}
        for step, at in zip(row.steps.tolist(), row.markers.tolist(), strict=True)
    ]
    annotated = text
    for mark in reversed(supervised):
        offset = len(tokenizer.decode(ids[: mark["position"] + 1]))
        label = {True: "correct", False: "wrong"}.get(mark["label"], mark["label"])
        annotated = (
            f"{annotated[:offset]}<<step {mark['step']}, token {mark['position']}: {label}>>{annotated[offset:]}"
        )
    return {"id": trace.id, "text": text, "annotated": annotated, "input_ids": ids, "supervised": supervised}
