"""Train with a loss of your own: focal loss, which counts for less on the steps that the model already gets right.

A loss on one step at a time is a function of the logits. It gives the same gradient on trees as on single rows.
"""

from prmtrain import evaluate, read_traces, train


def focal(logits):
    """Map [M, C] class logits to [M, C] losses: in column c, the loss if the label were class c."""
    log_p = logits.log_softmax(-1)
    return -((1 - log_p.exp()) ** 2) * log_p


rows = read_traces("demo:arithmetic", split="train")[:1000]
result = train({"train": {"max_steps": 20}}, data=rows, model="demo:tiny", objective=focal)
print(evaluate(read_traces("demo:arithmetic", split="test")[:200], model=result.prm, resamples=100).table)
