import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prmtrain import InputError, Trace
from prmtrain.config.load import load_recipe
from prmtrain.encoding.encoder import Encoder
from prmtrain.model.demo import DemoModel, demo_tokenizer
from prmtrain.training.defaults import resolve
from tests.support import tiny

TEMPLATES = ["plain", "babelscape", "qwen", "fover"]
TOKENIZERS = {
    "bytes": demo_tokenizer,
    "merging": tiny.merging_tokenizer,
    "sentencepiece": tiny.sentencepiece_tokenizer,
    "wordpiece": tiny.wordpiece_tokenizer,
}
TRACE = Trace("What is 2 + 3?", ["x = 2.", "so a = 1."], [True, False])


@functools.cache
def tokenizer_of(name):
    return TOKENIZERS[name]()


def source_of(tokenizer):
    source = DemoModel("tiny")
    source.tokenizer, source.whole_config = tokenizer, tiny.config("llama", len(tokenizer))
    return source


def spec_for(tokenizer, *overrides):
    source = source_of(tokenizer)
    return resolve(load_recipe(None, overrides), source)[1].spec


@functools.cache
def encoder_for(tokenizer, *overrides):
    return Encoder(tokenizer, spec_for(tokenizer, *overrides))


def encode(tokenizer, trace, *overrides, labelled_only=False):
    return next(encoder_for(tokenizer, *overrides).encode([trace], labelled_only=labelled_only))


def with_chat_template(template):
    tokenizer = tiny.merging_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


texts = st.lists(
    st.sampled_from(["x = 2.", " ", "\n", "ки", "a", "<extra_0>", "</s>", "<|end|>", "{step}"]), max_size=4
)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=25)
@given(problem=texts.map("".join), steps=st.lists(texts.map("".join), min_size=1, max_size=4))
@pytest.mark.slow
def test_a_prefix_encodes_to_a_prefix_and_each_step_ends_in_the_marker(name, template, problem, steps):
    tokenizer, override = tokenizer_of(name), f"prm.template={template}"
    marker = list(spec_for(tokenizer, override).marker_ids)
    whole = encode(tokenizer, Trace(problem, steps), override)
    assert len(whole.markers) == len(steps)
    for length, (at, end) in enumerate(zip(whole.markers, whole.ends, strict=True), 1):
        prefix = encode(tokenizer, Trace(problem, steps[:length]), override).input_ids.tolist()
        assert prefix == whole.input_ids[:end].tolist()
        assert prefix[-len(marker) :] == marker
        assert at == (end - len(marker) if template == "babelscape" else end - 1)


@pytest.mark.parametrize("template", TEMPLATES)
def test_labels_never_reach_the_ids(template):
    flipped = Trace(TRACE.problem, TRACE.steps, [False, None])
    first, second = (encode(tokenizer_of("merging"), trace, f"prm.template={template}") for trace in (TRACE, flipped))
    assert first.input_ids.tolist() == second.input_ids.tolist()
    first, second = (encode(tokenizer_of("merging"), trace, labelled_only=True) for trace in (TRACE, flipped))
    assert (first.target_mass.tolist(), second.target_mass.tolist()) == ([[0, 1], [1, 0]], [[1, 0]])


def test_soft_and_neutral_targets():
    row = encode(
        tokenizer_of("bytes"),
        Trace("p", ["a", "b", "c"], [0.75, "neutral", 1]),
        "data.neutral=class",
        labelled_only=True,
    )
    assert row.target_mass.tolist() == [[0.25, 0.75, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("name", ["bytes", "merging", "sentencepiece", "smollm2"])
def test_babelscape_has_the_ids_of_its_joined_prompt(name, request):
    tokenizer = request.getfixturevalue("smollm2_tokenizer") if name == "smollm2" else tokenizer_of(name)
    row = encode(tokenizer, Trace("What is 2 + 3?", ["x = 2.", "b=2 ", "c"]), "prm.template=babelscape")
    ids = tokenizer.encode("Problem: What is 2 + 3?\nSteps:\nStep 1: x = 2.\nки\nStep 2: b=2 \nки\nStep 3: c\nки")
    assert row.input_ids.tolist() == ids
    marker = list(spec_for(tokenizer, "prm.template=babelscape").marker_ids)
    assert row.markers.tolist() == [at for at in range(len(ids)) if ids[at : at + len(marker)] == marker]


def test_qwen_has_the_ids_of_its_model_card_prompt():
    tokenizer = tokenizer_of("merging")
    row = encode(tokenizer, TRACE, "prm.template=qwen")
    assert row.input_ids.tolist() == tokenizer.encode(
        "<|im_start|>system\nPlease reason step by step, and put your final answer within \\boxed{}.<|im_end|>\n"
        "<|im_start|>user\nWhat is 2 + 3?<|im_end|>\n<|im_start|>assistant\nx = 2.<extra_0>so a = 1.<extra_0>"
    )
    assert tokenizer.convert_ids_to_tokens(row.input_ids[row.markers].tolist()) == ["<extra_0>"] * 2


def test_fover_is_the_chat_template_read_where_the_verdict_is_predicted(smollm2_tokenizer):
    row = encode(smollm2_tokenizer, Trace("P?", ["one", "two"], [False, True]), "prm.template=fover")
    opening = smollm2_tokenizer.decode(row.input_ids).split("<|im_start|>user\n")[1].split("<|im_end|>")[0]
    assert opening.startswith("** Problem **\nP?\n\n** Task **\n")
    assert opening.endswith("\n\n** Sotluion **\none")
    turns = [("user", opening), ("assistant", "correct"), ("user", "two")]
    for step, count in enumerate([1, 3]):
        messages = [{"role": role, "content": content} for role, content in turns[:count]]
        ids = smollm2_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert row.input_ids[: row.markers[step] + 1].tolist() == ids


def test_a_chat_template_that_rewrites_the_last_turn_and_trims_is_frozen():
    tokenizer = with_chat_template(
        "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
        "{{ m.content | trim }};{% endfor %}{% if add_generation_prompt %}[assistant]<think>{% endif %}"
    )
    text = tokenizer.decode(encode(tokenizer, Trace("P", [" a ", "b\n"]), "prm.template=fover").input_ids)
    assert text.endswith("**\na;[assistant]correct;[user]b;[assistant]")


def test_qwen_on_a_model_with_no_system_role():
    tokenizer = with_chat_template(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    text = tokenizer.decode(encode(tokenizer, Trace("P", ["a"]), "prm.template=qwen").input_ids)
    assert text.startswith("[user]Please reason")
    assert text.endswith("\n\nP[assistant]a<extra_0>")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("name", ["merging", "sentencepiece", "smollm2"])
def test_special_tokens_and_markers_in_the_data_stay_text(name, template, request):
    tokenizer = request.getfixturevalue("smollm2_tokenizer") if name == "smollm2" else tokenizer_of(name)
    specials = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    text = "a " + "".join(tokenizer.convert_ids_to_tokens(sorted(specials))) + " ки\n\n{problem} {n} b"
    hostile, tame = (encode(tokenizer, Trace(body, [body, body]), f"prm.template={template}") for body in (text, "a b"))
    assert len(hostile.markers) == 2
    assert [t for t in hostile.input_ids if t in specials] == [t for t in tame.input_ids if t in specials]
    assert tokenizer.decode(hostile.input_ids).count(text) == 3


@pytest.mark.parametrize("marker", ["ки", " ки", "\\n"])
@pytest.mark.parametrize("name", ["merging", "sentencepiece"])
def test_a_marker_never_merges_with_its_step(name, marker):
    tokenizer = tokenizer_of(name)
    row = encode(tokenizer, Trace("p", ["a=1.", "b=2 ", "c"]), f'prm.marker="{marker}"')
    assert len(row.markers) == 3
    assert len(set(row.input_ids[row.markers])) == 1
    marker = marker.replace("\\n", "\n")
    assert tokenizer.decode(row.input_ids, skip_special_tokens=True) == f"p\n\na=1.{marker}b=2 {marker}c{marker}"


def test_own_template_keeps_other_braces():
    tokenizer = tokenizer_of("merging")
    template = r"prm.template={prefix: 'Q \boxed{}: {problem} ', step: '({n}) {step}', marker: '|', separator: ' '}"
    assert (
        tokenizer.decode(encode(tokenizer, Trace("p", ["a", "b"]), template).input_ids)
        == r"Q \boxed{}: p (1) a| (2) b|"
    )


def test_plain_ends_steps_with_sep_when_line_breaks_have_no_token():
    tokenizer = tokenizer_of("wordpiece")
    ids = encode(tokenizer, Trace("p", ["a", ""])).input_ids.tolist()
    assert tokenizer.convert_ids_to_tokens(ids) == ["[CLS]", "p", "a", "[SEP]", "[SEP]"]
    with pytest.raises(InputError, match="has no tokens"):
        spec_for(tokenizer, 'prm.marker="\\n"')


def test_label_tokens_are_first_tokens_and_must_differ(smollm2_tokenizer):
    spec = spec_for(smollm2_tokenizer, "prm.head=label_token")
    assert spec.label_token_ids == tuple(smollm2_tokenizer.encode(word)[0] for word in ("incorrect", "correct"))
    with pytest.raises(InputError, match="must start with different tokens"):
        spec_for(smollm2_tokenizer, "prm.head=label_token", "prm.label_tokens={correct: is right, wrong: is wrong}")


def test_label_tokens_get_no_leading_space_from_sentencepiece():
    tokenizer = tokenizer_of("sentencepiece")
    spec = spec_for(tokenizer, "prm.head=label_token")
    assert tokenizer.convert_ids_to_tokens(list(spec.label_token_ids)) == ["incorrect", "correct"]


def test_another_tokenizer_is_refused():
    with pytest.raises(InputError, match="not the one this PRM was trained with"):
        Encoder(tokenizer_of("bytes"), spec_for(tokenizer_of("sentencepiece")))


def test_label_tokens_take_the_space_that_the_chat_template_gives_them():
    tokenizer = with_chat_template(
        "{% for m in messages %}{{ '[Q] ' + m.content + ' [A]' if m.role == 'user' else ' ' + m.content }}{% endfor %}"
    )
    spec = spec_for(tokenizer, "prm.head=label_token", "prm.template=fover")
    assert [tokenizer.decode([token]) for token in spec.label_token_ids] == [" incorrect", " correct"]


def test_a_marker_that_the_tokenizer_does_not_know_gets_a_warning(caplog):
    spec_for(tokenizer_of("wordpiece"), "prm.template=babelscape")
    assert "does not know the step marker" in caplog.text


def test_a_marker_that_the_model_has_no_embedding_for_is_refused():
    tokenizer = demo_tokenizer()
    source = source_of(tokenizer)
    tokenizer.add_tokens(["<extra_0>"], special_tokens=True)
    with pytest.raises(InputError, match="but not to its model"):
        resolve(load_recipe(None, ["prm.template=qwen"]), source)
