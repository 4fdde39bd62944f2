"""An option whose value is a text, or `@FILE`."""

from prmtrain.errors import InputError
from prmtrain.files import read_text, user_path


def given_text(value: str) -> str:
    if not value.startswith("@"):
        return value
    try:
        return read_text(user_path(value[1:]))
    except InputError as error:
        raise InputError(f"{value} names a file, but {error}.") from None
