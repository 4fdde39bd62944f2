"""The default head: a linear layer with one logit for each class, as in TRL."""

from prmtrain.model.heads.base import Head


class ClassifierHead(Head):
    name = "classifier"
