import pytest

from prmtrain import InputError
from prmtrain.config.load import load_recipe
from prmtrain.training.arguments import RunArguments, training_arguments


@pytest.fixture
def load(tmp_path):
    def run(text, *overrides):
        (tmp_path / "r.yaml").write_text(text)
        return load_recipe(str(tmp_path / "r.yaml"), overrides)

    return run


def arguments(tmp_path, *overrides):
    return training_arguments(
        load_recipe(None, [f"train.output_dir={tmp_path}", *overrides]).train, RunArguments, metrics=()
    )


def test_a_later_override_wins(load):
    recipe = load("train: {seed: 1, max_steps: 5}", "train.seed=2", "train.seed=3")
    assert (recipe.train.seed, recipe.train.max_steps) == (3, 5)


def test_yaml_reads_as_people_expect(load):
    train = load("prm:\ntrain:\n  weight_decay: 1e-5\n  save_strategy: no\n  output_dir: 007\n  resume: yes").train
    assert (train.weight_decay, train.save_strategy, train.output_dir, train.resume) == (1e-5, "no", "007", True)


@pytest.mark.parametrize(
    ("value", "marker"), [(" ки", " ки"), ("#", "#"), ("*", "*"), ("a=b: c", "a=b: c"), (r'"\n"', "\n"), ("1", "1")]
)
def test_override_text_stays_as_typed(value, marker):
    assert load_recipe(None, [f"prm.marker={value}"]).prm.marker == marker


def test_sources_are_a_path_a_mapping_or_a_list(load):
    assert [(s.path, s.weight) for s in load("data: {train: [a, {path: b, weight: 2}]}").data.train] == [
        ("a", 1),
        ("b", 2),
    ]
    (source,) = load("data: {eval: org/set}", "data.eval.split=gsm8k").data.eval
    assert (source.path, source.split) == ("org/set", "gsm8k")
    assert load("data: {eval: a}", "data.eval=null").data.eval == ()


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("train.learning_rat=1", "train.learning_rate"),
        ("train.lr=1", "train.learning_rate"),
        ("train.warmup_step=1", "train.warmup_steps"),
        ("train.max_length=1", "data.max_length"),
        ("data.nuetral=class", "data.neutral"),
        ("data.max_tokens=1", "packing.max_tokens"),
        ("learning_rate=1", "train.learning_rate"),
        ("trian.seed=1", "train"),
        ("prm.template.markr=x", "prm.template.marker"),
        ("data.train=[{path: a, wieght: 2}]", "data.train.weight"),
        ("data.prm800k.giveup=drop", "data.prm800k.give_up"),
    ],
)
def test_a_mistyped_key_gets_the_nearest_right_one(tmp_path, override, advice):
    with pytest.raises(InputError, match=f"unknown key .* Did you mean '{advice}'"):
        arguments(tmp_path, override)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prm.head=scaler", "prm.head is 'scaler'.*'scalar'"),
        ("prm.template=qwn", "prm.template is 'qwn'.*'qwen'"),
        ("prm.template={step: x}", "step must contain {step}"),
        ("prm.template={marker: '{n}'}", "{n} belongs in step"),
        ("packing.max_tokens=0", "packing.max_tokens is 0"),
        ("packing.max_tokens=true", "packing.max_tokens: .*not a switch"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.save_steps=often", "train.save_steps is 'often'"),
        ("train.optim=sdg", "sdg"),
        ("train.report_to=wanbd", "wanbd"),
        ("train.per_device_train_batch_size=8", "train.packs_per_step"),
        ("train.hub_token=x", "HF_TOKEN"),
        ("train.eval_strategy=epoch", "has no data for it"),
        ("data.train=[a", "data.train=\\[a"),
        ("model.revision=1.10", "Put it in quotes"),
        ("prm.marker=[STEP]", "put it in quotes"),
        ("data.seed=[!!int x]", "not valid YAML"),
        ("data=3", "data is 3"),
        ("quickstart", "not an override"),
    ],
)
def test_bad_values(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        arguments(tmp_path, override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  seed: 2", "r.yaml, line 3: the key 'seed' is repeated"),
        ("train:\n\tseed: 1", "r.yaml, line 2"),
        ("- a", "a mapping of sections"),
        ("model: !!python/name:os.getcwd", "r.yaml, line 1"),
    ],
)
def test_bad_yaml(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_an_override_does_not_discard_a_named_template(load):
    with pytest.raises(InputError, match=r"Set prm.template as a whole"):
        load("prm: {template: babelscape}", "prm.template.marker=x")


def test_other_training_arguments_are_reachable_and_typed(tmp_path):
    built = arguments(tmp_path, "train.weight_decay=1e-2", "train.bf16=no", "train.report_to=[]", "train.save_steps=3")
    assert (built.weight_decay, built.bf16, built.report_to, built.save_steps) == (0.01, False, [], 3)


def test_a_cpu_trains_in_fp32_and_reports_nowhere(tmp_path):
    built = arguments(tmp_path, "train.use_cpu=true")
    assert (built.bf16, built.fp16, built.report_to, built.push_to_hub) == (False, False, [], False)


def test_a_mistyped_recipe_name():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")
