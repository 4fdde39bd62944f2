"""Reading and writing YAML, with PyYAML adjusted to what people expect.

Scalars are read much as in YAML 1.2, and a tab may stand for a space. Only what JSON can hold is read, so no tag builds
an object. Repeated keys are errors, and the size is limited, since a few lines of aliases can stand for gigabytes.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import yaml

from prmtrain.errors import InputError, first_line
from prmtrain.runtime.text import read_text

logger = logging.getLogger(__name__)

MOST_BYTES = 2**20
MOST_VALUES = 100_000
MOST_LEVELS = 50
_TOO_LONG = f"it is longer than {MOST_BYTES:,} bytes, the limit for YAML"
_TOO_DEEP = f"it is nested more than {MOST_LEVELS} deep"
_TOO_MANY = f"it holds more than {MOST_VALUES:,} values or {MOST_BYTES:,} characters, with any aliases expanded"

_TAG = "tag:yaml.org,2002:"
# Unlike in YAML 1.1, `1e-5` is a number, while `no` and `007` are text.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "null": r"null|Null|NULL|~|",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}
# Copying from a web page or a chat leaves these in unquoted text.
_NO_BREAK_SPACE = re.compile("\xa0|[\\w.]+:\xa0")
_CURLY_QUOTED = re.compile("\u201c[^\u201c\u201d]*\u201d")


class SpeltNumber:
    """A number that Python would print differently, such as `1.10` or `2025_01`, with the text that was typed.

    A key that wants text can then take the spelling or refuse the number, instead of silently getting "1.1".
    """

    spelling: str


class _SpeltInt(SpeltNumber, int):
    """An integer with its spelling."""


class _SpeltFloat(SpeltNumber, float):
    """A float with its spelling."""


def read(path: Path) -> Any:
    """Return the value in a YAML file."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(_TOO_LONG)
        text = read_text(path, errors="surrogateescape")  # `parse` then names the line of a byte that is not UTF-8
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    return parse(text, str(path))


def parse(text: str, origin: str) -> Any:
    """Return the value of a YAML text, or raise an `InputError` that names `origin`, the line and the cause."""
    try:
        if len(text) > MOST_BYTES:
            raise _error(_TOO_LONG)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        cause = "is not UTF-8" if "\ud800" <= text[error.position] <= "\udfff" else "holds a control character"
        raise InputError(f"{origin}, line {number}: it {cause}. Save it as plain UTF-8 text.") from None
    except (ValueError, LookupError, OverflowError) as error:  # a value that does not fit its tag, or a bad escape
        raise InputError(f"{origin} is not valid YAML: {first_line(error)}") from None


def is_scalar(text: str) -> bool:
    """Return whether a text would be read as a number, a boolean or null."""
    return any(re.fullmatch(form, text) for form in _SCALARS.values())


def dump(values: Mapping[str, Any], stream: TextIO) -> None:
    """Write YAML that `parse` reads back as the same values."""
    yaml.dump(values, stream, _Dumper, sort_keys=False, allow_unicode=True)


def _error(problem: str, mark: Any = None) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    _composed = 0

    def scan_to_next_token(self) -> None:
        """Skip tabs as well as spaces. YAML forbids tabs only as indentation, but PyYAML forbids them everywhere."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            indents = self._starts_line()
            while self.peek() in " \t":
                self.forward()
            if indents and self.peek() not in "#\r\n\0":
                raise _error("it is indented with a tab. YAML takes only spaces there", self.get_mark())
            super().scan_to_next_token()
        if self.prefix(3) == "```":
            raise _error("remove the code fence (```)", self.get_mark())

    def scan_plain(self) -> Any:
        """Scan unquoted text, and point out what copying left in it. Only the scanner knows what is unquoted."""
        starts_line, token = self._starts_line(), super().scan_plain()
        if starts_line and _NO_BREAK_SPACE.match(token.value):
            raise _error("there is a no-break space where YAML needs a plain one", token.start_mark)
        if _CURLY_QUOTED.fullmatch(token.value):
            logger.warning('The curly quotes of %s are part of the text. Only straight ones (") quote.', token.value)
        return token

    def _starts_line(self) -> bool:
        """Return whether only indentation comes before the scanner's place on its line."""
        return not self.flow_level and not self.buffer[self.pointer - self.column : self.pointer].strip()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stop at the limit on values, so that a file far over it is not parsed to its end."""
        self._composed += 1
        if self._composed > MOST_VALUES:
            raise _error(_TOO_MANY, self.get_mark())
        return super().compose_node(parent, index)

    def compose_document(self) -> Any:
        """Return the document's nodes, checked before any value is built. An alias is still a mere reference here."""
        try:
            root: Any = super().compose_document()
        except RecursionError:
            raise _error(_TOO_DEEP, self.get_mark()) from None
        characters = 0
        for values, node in enumerate(_expanded(root, ()), 1):
            characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
            if values > MOST_VALUES or characters > MOST_BYTES:
                raise _error(_TOO_MANY, node.start_mark)
            _check_tag_and_keys(node)
        return root

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Return a number, as a `SpeltNumber` if Python would print it differently."""
        number = self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelt = _SpeltInt(number) if isinstance(number, int) else _SpeltFloat(number)
        spelt.spelling = node.value
        return spelt


def _expanded(node: yaml.Node, ancestors: tuple[yaml.Node, ...]) -> Iterator[yaml.Node]:
    """Yield a node and all the nodes inside it. Those of an anchor come again for each of its aliases."""
    if node in ancestors:
        raise _error("an alias stands inside its own anchor", node.start_mark)
    if len(ancestors) >= MOST_LEVELS:
        raise _error(_TOO_DEEP, node.start_mark)
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for child in chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _expanded(child, (*ancestors, node))


def _check_tag_and_keys(node: yaml.Node) -> None:
    """Refuse a tag for anything that JSON lacks, and a repeated key, of which PyYAML would silently keep the last."""
    if node.tag.removeprefix(_TAG) not in (*_SCALARS, "str", "seq", "map", "merge"):
        raise _error(f"the tag {node.tag.replace(_TAG, '!!')} is not allowed; write a plain value", node.start_mark)
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                raise _error(f"the key {key.value!r} is repeated from line {lines[key.value]}", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote a text with line breaks, so that templates are legible, and any that would be misread without."""
        quoted = re.search("[\n\x85\u2028\u2029]", text) or is_scalar(text) or _CURLY_QUOTED.fullmatch(text)
        return self.represent_scalar(f"{_TAG}str", text, '"' if quoted else None)

    def represent_spelt(self, number: SpeltNumber) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + ("int" if isinstance(number, int) else "float"), number.spelling)


_Loader.yaml_implicit_resolvers = {
    None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in (_SCALARS | {"merge": "<<"}).items()]
}
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(f"(?:{_SCALARS['float']})$"), None)
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(SpeltNumber, _Dumper.represent_spelt)
