"""A language model that writes solutions: a local transformers model, or an OpenAI-compatible server."""

from prmtrain.policy.base import Completion, Policy, PolicyError, Prompt
from prmtrain.policy.settings import PolicySettings

__all__ = ["Completion", "Policy", "PolicyError", "PolicySettings", "Prompt"]
