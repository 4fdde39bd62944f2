"""Chat messages, in OpenAI's shape (`role`, `content`) or ShareGPT's (`from`, `value`). Only their text is read."""

from typing import Any

from prmtrain.data.ledger import Ledger
from prmtrain.errors import InputError, brief

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}


def turns(messages: list[Any], name: str, ledger: Ledger) -> list[tuple[str, str]]:
    """Return the role and text of each message. A leading system message is dropped, since a template has its own."""
    found = [_turn(message, f"{name}[{place}]") for place, message in enumerate(messages)]
    if found and found[0][0] == "system":
        ledger.drop("system_messages_dropped")
        return found[1:]
    return found


def text_of(value: Any, name: str, role: str, ledger: Ledger) -> str:
    """Return the text of a field, which is a string or a chat of one message from `role`. Errors call it `name`."""
    if isinstance(value, str):
        return value
    messages = [value] if isinstance(value, dict) else value
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise InputError(f"{name!r} must be a string, not {'null' if value is None else brief(value)}")
    found = turns(messages, name, ledger)
    if (roles := [each for each, _ in found]) != [role]:
        raise InputError(f"as chat messages, {name!r} must be one {role} message, but its roles are {brief(roles)}")
    return found[0][1]


def _turn(message: Any, name: str) -> tuple[str, str]:
    fields = {str(key).lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise InputError(f"{name} must be a message of the system, the user or the assistant, not {brief(message)}")
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError(f"the content of {name} must be text, not {brief(content)}")
    return _ROLES[role.lower()], "".join(part["text"] for part in parts)
