"""Train a head of your own. It is saved with the model, and loads again wherever this class has been defined."""

from torch import nn

from prmtrain import PRM, Head, read_traces, train


class Bottleneck(Head):
    name = "bottleneck"

    def module(self, width, classes):
        """Return layers that map a step's hidden state to its class logits."""
        return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16), nn.GELU(), nn.Linear(16, classes))


rows = read_traces("demo:arithmetic", split="train")[:1000]
result = train({"prm": {"head": "bottleneck"}, "train": {"max_steps": 20}}, data=rows, model="demo:tiny")
prm = PRM.from_pretrained(result.output_dir)
print(prm.score("Start with 5. Add 1. Subtract 4. What is the result?", ["5 + 1 = 6", "6 - 4 = 3"]).step_scores)
