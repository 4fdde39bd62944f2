"""Train with a loss that couples steps: within a solution, each correct step should outscore each wrong one."""

from torch.nn.functional import softplus

from prmtrain import Objective, read_traces, train


class RankSteps(Objective):
    def loss(self, markers):
        """Return the sum over all pairs. `targets` has a column for each class: wrong, then correct."""
        total = 0
        for logits, targets in markers.traces():
            score = logits[:, 1] - logits[:, 0]
            pairs = targets[:, 1, None] * targets[None, :, 0]  # [correct step, wrong step]
            total += (pairs * softplus(score[None, :] - score[:, None])).sum()
        return total

    def weight(self, markers):
        """Return the number of pairs, so that an optimiser step's loss is the mean over its pairs."""
        return sum(float(targets[:, 1].sum() * targets[:, 0].sum()) for _, targets in markers.traces())


if __name__ == "__main__":
    rows = [trace for trace in read_traces("demo:arithmetic", split="test") if {True, False} <= set(trace.labels)]
    result = train({"train": {"max_steps": 20}}, data=rows, model="demo:tiny", objective=RankSteps())
    print(f"Mean loss of a pair: {result.metrics['train_loss']:.3f}")
