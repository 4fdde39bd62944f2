"""Tiny checkpoints in the published layouts, against a computation that follows each model card with plain torch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

from prmtrain import PRM, InputError
from tests.support import tiny

PROBLEM, STEPS = "What is 2 + 3?", ["x = 2.", "so a = 1.", "The answer is 5"]
TASK = 'Judge each {step of} the proof.\nSay "correct" or "incorrect".'
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Checkpoint:
    def __init__(self, folder, family="qwen2", tokenizer=None, head=None, prefix="model.", **config):
        """`head` gives the layers that replace the output layer, by name and shape."""
        tokenizer = tokenizer or tiny.merging_tokenizer()
        tokenizer.chat_template = CHAT
        self.folder = tiny.save_base_model(
            folder,
            family,
            tokenizer,
            sliding_window=None,
            **{"layer_types": ["full_attention"] * 2} if family == "qwen2" else {},
        )
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        self.head = {name: torch.nn.Linear(*shape) for name, shape in (head or {}).items()}
        if head:
            tensors = {prefix + name: tensor for name, tensor in self.model.model.state_dict().items()}
            self.save(
                tensors | {f"{n}.{k}": v for n, layer in self.head.items() for k, v in layer.state_dict().items()}
            )
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))

    def save(self, tensors):
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def outputs(self, ids):
        if not self.head:
            return self.model(torch.tensor([ids])).logits[0]
        values = self.model.model(torch.tensor([ids])).last_hidden_state[0]
        for place, layer in enumerate(self.head.values()):
            values = layer(values.relu() if place else values)
        return values

    def chat(self, *turns, **options):
        messages = [{"role": role, "content": content} for role, content in turns]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def verdicts(self, first, good, bad):
        """One pass for each step, read where the assistant's answer would start."""
        turns, scores = [], []
        for text in [first, *STEPS[1:]]:
            logits = self.outputs(self.chat(*turns, ("user", text), add_generation_prompt=True))[-1]
            scores.append(
                logits[[self.tokenizer.encode(w, add_special_tokens=False)[0] for w in (good, bad)]].softmax(0)[0]
            )
            turns += [("user", text), ("assistant", good)]
        return torch.stack(scores)


def qwen(root):
    remote = {
        "architectures": ["Qwen2ForProcessRewardModel"],
        "auto_map": {"AutoModel": "absent.Model", "AutoConfig": "absent.Config"},
    }
    made = Checkpoint(root / "q", head={"score.0": (32, 32), "score.2": (32, 2)}, **remote)
    system = r"Please reason step by step, and put your final answer within \boxed{}."
    ids = made.chat(("system", system), ("user", PROBLEM), ("assistant", "<extra_0>".join(STEPS) + "<extra_0>"))
    return made, made.outputs(ids).softmax(-1)[torch.tensor(ids) == made.tokenizer.encode("<extra_0>")[0], 1]


def apart(made, start):
    ids, reads = start, []
    for step in STEPS:
        ids = (
            ids
            + made.tokenizer.encode(step, add_special_tokens=False)
            + made.tokenizer.encode("\n", add_special_tokens=False)
        )
        reads.append(len(ids) - 1)
    return made.outputs(ids)[reads]


def skywork(root):
    tokenizer = tiny.merging_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    made = Checkpoint(
        root / "s", tokenizer=tokenizer, head={"v_head.summary": (32, 1)}, architectures=["Qwen2ForRewardModel"]
    )
    torch.save(load_file(made.folder / "model.safetensors"), made.folder / "pytorch_model.bin")
    (made.folder / "model.safetensors").unlink()
    return made, apart(made, made.tokenizer.encode(f"<|im_start|>{PROBLEM}\n"))[:, 0].sigmoid()


def trl(root):
    labels = {"architectures": ["MistralForTokenClassification"]}
    made = Checkpoint(root / "t", "mistral", tiny.sentencepiece_tokenizer(), head={"score": (32, 2)}, **labels)
    start = [made.tokenizer.bos_token_id, *made.tokenizer.encode(PROBLEM, add_special_tokens=False)]
    assert AutoModelForTokenClassification.from_pretrained(made.folder).score.weight.equal(made.head["score"].weight)
    return made, apart(made, start).softmax(-1)[:, 1]


def math_shepherd(root):
    corpus = ["a + - b ки\nStep 1: x ки"] * 30
    made = Checkpoint(root / "math-shepherd-mistral-7b-prm", "mistral", tiny.sentencepiece_tokenizer(corpus))
    ids = made.tokenizer.encode(f"{PROBLEM} " + "\n".join(f"Step {n}: {step} ки" for n, step in enumerate(STEPS, 1)))
    (_, good, bad), (_, marker) = made.tokenizer.encode("+ -"), made.tokenizer.encode("ки")
    return made, made.outputs(ids)[torch.tensor(ids) == marker][:, [good, bad]].softmax(-1)[:, 0]


def rlhflow(root):
    made = Checkpoint(root / "Llama3.1-8B-PRM-Deepseek-Data")
    return made, made.verdicts(f"{PROBLEM} {STEPS[0]}", "+", "-")


def opening(task):
    return f"** Problem **\n{PROBLEM}\n\n** Task **\n{task}\n\n** Sotluion **\n{STEPS[0]}"


def fover(root):
    made = Checkpoint(root / "Qwen-2.5-7B-FoVer-PRM")
    return made, made.verdicts(opening(TASK), "correct", "incorrect")


def babelscape(root, head=None, prefix="model."):
    remote = {"architectures": ["SomeRegressionModel"], "auto_map": {"AutoModel": "absent.Model"}}
    made = Checkpoint(root / "b", "llama", head=head or {"regressor": (32, 1)}, prefix=prefix, **remote)
    ids = made.tokenizer.encode(
        f"Problem: {PROBLEM}\nSteps:\n" + "\n".join(f"Step {n}: {s}\nки" for n, s in enumerate(STEPS, 1))
    )
    return made, made.outputs(ids)[torch.tensor(ids) == made.tokenizer.encode("ки")[0], 0].sigmoid()


def deep_babelscape(root):
    return babelscape(root, {"head.2": (32, 8), "head.10": (8, 1)}, "backbone.")


@pytest.mark.parametrize("layout", [qwen, skywork, trl, math_shepherd, rlhflow, fover, babelscape, deep_babelscape])
def test_a_layout_scores_as_its_card_says(tmp_path, caplog, layout):
    made, expected = layout(tmp_path)
    prm = PRM.from_pretrained(made.folder, device="cpu", instruction=TASK if layout is fover else None)
    assert len(expected) == 3 and expected.std() > 1e-3
    assert prm.score(PROBLEM, STEPS).step_scores == pytest.approx(expected.tolist(), abs=1e-5)
    assert ("unverified" in caplog.text) == ("babelscape" in layout.__name__)
    assert prm.aggregate == {qwen: "product", rlhflow: "mean"}.get(layout, "min")


def test_a_renamed_language_model_is_refused_until_its_format_is_given(tmp_path):
    made, expected = rlhflow(tmp_path)
    folder = shutil.move(made.folder, tmp_path / "mine")
    with pytest.raises(InputError, match=r"not a trained PRM.*--model-format"):
        PRM.from_pretrained(folder)
    prm = PRM.from_pretrained(folder, format="rlhflow", device="cpu")
    assert prm.score(PROBLEM, STEPS).step_scores == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_plain_model_judges_when_asked(tmp_path):
    made, expected = fover(tmp_path)
    folder = shutil.move(made.folder, tmp_path / "plain")
    own, ours = (PRM.from_pretrained(folder, format="judge", instruction=task, device="cpu") for task in (TASK, None))
    assert own.score(PROBLEM, STEPS).step_scores == pytest.approx(expected.tolist(), abs=1e-5)
    assert ours.score(PROBLEM, STEPS).step_scores != pytest.approx(expected.tolist(), abs=1e-3)


def test_fover_needs_its_instruction_from_the_user_or_a_row(cli, tmp_path):
    made, expected = fover(tmp_path)
    row = {"problem": PROBLEM, "solution_steps": STEPS}
    plain = tiny.write_jsonl(tmp_path / "plain.jsonl", [row])
    spoken = tiny.write_jsonl(
        tmp_path / "spoken.jsonl", [row | {"messages": [{"role": "user", "content": opening(TASK)}]}]
    )
    (tmp_path / "task.txt").write_text(TASK + "\n")
    refused = cli("score", plain, "--model", made.folder)
    assert (refused.code, "the instruction that it was trained on" in refused.err) == (2, True)
    for given in ([spoken], [plain, "--instruction", TASK], [plain, "--instruction", f"@{tmp_path / 'task.txt'}"]):
        scored = json.loads(cli("score", *given, "--model", made.folder, "model.dtype=float32").out)
        assert scored["step_scores"] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("layout", "change", "format", "message"),
    [
        (qwen, {"score.2.bias": None}, None, "whole qwen head"),
        (qwen, {"score.2.weight": None, "score.2.bias": None}, None, "whole babelscape head|no format"),
        (qwen, {"score.0.weight": None, "score.0.bias": None}, "qwen", "whole qwen head"),
        (qwen, {"model.norm.weight": None}, None, "model.norm.weight"),
        (trl, {"score.weight": None, "score.bias": None}, None, "no head"),
        (trl, {"score.weight": None, "score.bias": None}, "trl", "it has nothing"),
        (trl, {"score.bias": None}, None, "whole trl head"),
        (babelscape, {"pre_norm.weight": torch.ones(32)}, None, "whole babelscape head"),
        (babelscape, {"regressor.scale": torch.ones(1)}, None, "whole babelscape head"),
        (rlhflow, {"value.weight": torch.ones(5, 32)}, None, "no format that we know"),
        (rlhflow, {}, "skywork", "whole skywork head"),
    ],
)
def test_a_missing_or_unknown_weight_is_an_error(tmp_path, layout, change, format, message):
    made, _ = layout(tmp_path)
    made.save({k: v for k, v in (load_file(made.folder / "model.safetensors") | change).items() if v is not None})
    with pytest.raises(InputError, match=message):
        PRM.from_pretrained(made.folder, format=format)


@pytest.mark.parametrize(("labels", "advice"), [(["wrong", "correct"], "Copy it"), (["O", "PERSON"], "format trl")])
def test_a_classifier_with_named_labels_is_not_taken_for_trls(tmp_path, labels, advice):
    config = trl(tmp_path)[0].folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"id2label": dict(enumerate(labels))}))
    with pytest.raises(InputError, match=advice):
        PRM.from_pretrained(config.parent)


def test_part_of_a_published_name_is_not_enough(tmp_path):
    with pytest.raises(InputError, match="not a trained PRM"):
        PRM.from_pretrained(Checkpoint(tmp_path / "base-for-math-shepherd-prm").folder)


def test_an_instruction_goes_to_the_models_that_take_one(evaluate, rows_file, trained, tmp_path):
    judge = fover(tmp_path)[0].folder
    assert evaluate(rows_file, "--model", judge, "--model", trained(), "--instruction", TASK, "--perturb", 0).code == 0
    assert "takes no instruction" in evaluate(rows_file, "--model", trained(), "--instruction", TASK).err
    assert "is empty" in evaluate(rows_file, "--model", judge, "--instruction", " ").err
    assert "holds {n}" in evaluate(rows_file, "--model", judge, "--instruction", "x_{n}").err


@pytest.mark.parametrize(
    ("layout", "file", "content", "message"),
    [
        (skywork, "pytorch_model.bin", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (rlhflow, "model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (skywork, "pytorch_model.bin", "junk", "is damaged"),
        (skywork, "model.safetensors.index.json", "{}", "no weight_map"),
    ],
)
def test_damaged_weights_are_named(tmp_path, layout, file, content, message):
    folder = layout(tmp_path)[0].folder
    (folder / file).write_text(content)
    with pytest.raises(InputError, match=message):
        PRM.from_pretrained(folder)
