"""Row-by-row training, written the slow and obvious way: the stock model, one trace at a time, no mask of ours."""

import torch
import torch.nn.functional as F


def step_loss(logits, label, spec):
    """The textbook loss of one step, from the model's outputs at its marker."""
    if spec.head == "scalar":
        target = torch.tensor(float(label))
        if spec.loss == "squared_error":
            return F.mse_loss(logits[0].sigmoid(), target)
        return F.binary_cross_entropy_with_logits(logits[0], target)
    target = torch.tensor(distribution(label)[: len(spec.classes)])
    if spec.loss == "full_vocabulary":
        return F.cross_entropy(
            logits, torch.zeros_like(logits).index_put((torch.tensor(spec.label_token_ids),), target)
        )
    return F.cross_entropy(logits[list(spec.label_token_ids)] if spec.head == "label_token" else logits, target)


def distribution(label):
    return [0.0, 0.0, 1.0] if label == "neutral" else [1.0 - label, float(label), 0.0]


def mean_loss(model, rows, spec):
    """`rows` are (ids, [(position, label, weight), ...])."""
    total, mass = 0.0, 0.0
    for ids, steps in rows:
        logits = model(input_ids=torch.tensor([list(ids)])).logits[0]
        for position, label, weight in steps:
            total, mass = total + weight * step_loss(logits[position], label, spec), mass + weight
    return total / mass


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return current_gradient(model)


def current_gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def relative_error(value, reference):
    return ((value - reference).norm() / reference.norm()).item()
