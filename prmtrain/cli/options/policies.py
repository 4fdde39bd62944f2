"""The arguments that name a policy and say how it samples."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from prmtrain.cli.options.values import above_zero, at_least, given_text, number
from prmtrain.errors import InputError
from prmtrain.policy import PolicySettings

_SERVER_ONLY = ("policy_model", "request_timeout", "retries")
_SETTINGS = ("prompt", "chat", "temperature", "top_p", "max_tokens", "concurrency", "request_timeout", "retries")


def add_policy_options(
    parser: ArgumentParser, *, max_tokens: int = PolicySettings.max_tokens, required: bool = False
) -> None:
    add, usual = parser.add_argument_group("the policy").add_argument, PolicySettings
    add("--policy", required=required, metavar="P", help="a model's folder or Hub id, or an OpenAI-compatible URL")
    add("--policy-model", metavar="NAME", help="the model on the server (default: the only one that it lists)")
    add("--prompt", metavar="TEXT", help="the question, with {problem} in it, or @FILE to read it from a file")
    add("--chat", action=BooleanOptionalAction, help="use the chat template (default: on a server, or as it was tuned)")
    add(
        "--temperature",
        type=number("of 0 or more", lambda value: value >= 0),
        metavar="T",
        help=f"0 takes the likeliest token (default: {usual.temperature:g})",
    )
    add(
        "--top-p",
        type=number("above 0 and up to 1", lambda value: 0 < value <= 1),
        metavar="P",
        help=f"draw from the likeliest tokens that make up this share (default: {usual.top_p:g})",
    )
    add("--max-tokens", type=at_least(1), metavar="N", help=f"of one completion (default: {max_tokens})")
    add(
        "--concurrency",
        type=at_least(1),
        metavar="N",
        help=f"requests in flight, or a local model's batch size (default: {usual.concurrency})",
    )
    add("--request-timeout", type=above_zero, metavar="SECONDS", help=f"(default: {usual.request_timeout:g})")
    add("--retries", type=at_least(0), metavar="N", help=f"of a request that fails (default: {usual.retries})")
    parser.set_defaults(usual_max_tokens=max_tokens)


def is_server(arguments: Namespace) -> bool:
    return "://" in (arguments.policy or "")


def policy_settings(arguments: Namespace, sharing: int = 1) -> PolicySettings | None:
    """`sharing` processes divide the concurrency between them."""
    idle = (*_SETTINGS, *_SERVER_ONLY) if arguments.policy is None else () if is_server(arguments) else _SERVER_ONLY
    for name in idle:
        if getattr(arguments, name) is not None:
            wanted = "--policy" if arguments.policy is None else "a server's address as --policy"
            raise InputError(f"--{name.replace('_', '-')} has no effect without {wanted}.")
    if arguments.policy is None:
        return None
    given = {name: value for name in _SETTINGS if (value := getattr(arguments, name)) is not None}
    given.setdefault("max_tokens", arguments.usual_max_tokens)
    given["concurrency"] = given.get("concurrency", PolicySettings.concurrency) // sharing
    if "prompt" in given:
        given["prompt"] = given_text(given["prompt"])
    if is_server(arguments):
        return PolicySettings(arguments.policy_model, arguments.policy, **given).pinned()
    return PolicySettings(arguments.policy, **given).pinned()
