"""YAML as people expect it, and within limits. It yields only what JSON can hold, so no tag builds an object."""

import logging
import re
from collections.abc import Mapping
from typing import Any, TextIO

import yaml

from prmtrain.errors import InputError, first_line

logger = logging.getLogger(__name__)

MOST_BYTES = 2**20
MOST_VALUES = 100_000
MOST_LEVELS = 50

_TAG = "tag:yaml.org,2002:"
# Unlike in YAML 1.1, `1e-5` is a number, while `no` and `007` are text.
_SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "null": r"null|Null|NULL|~|",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}
# What copying from a web page or a chat leaves in unquoted text.
_NO_BREAK_SPACE = re.compile("\xa0|[\\w.]+:\xa0")
_CURLY_QUOTED = re.compile("\u201c[^\u201c\u201d]*\u201d")


class Spelt:
    """A number that Python would write otherwise, such as `1.10` or `2025_01`. As text, it would be changed."""

    spelling: str


class _SpeltInt(Spelt, int):
    pass


class _SpeltFloat(Spelt, float):
    pass


def parse(text: str | bytes, origin: str) -> Any:
    try:
        if len(text) > MOST_BYTES:
            raise _fault(f"it is longer than {MOST_BYTES:,} bytes, the limit for YAML")
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
    except yaml.reader.ReaderError as error:
        cause = "holds a control character" if error.encoding == "unicode" else "is not UTF-8"
        raise InputError(f"{origin} {cause} at position {error.position + 1}. Save it as plain UTF-8 text.") from None
    except (ValueError, LookupError, OverflowError) as error:  # a value that does not fit its tag, or a bad escape
        raise InputError(f"{origin} is not valid YAML: {first_line(error)}") from None


def is_scalar(text: str) -> bool:
    """Whether it is a number, a boolean or null."""
    return any(re.fullmatch(form, text) for form in _SCALARS.values())


def dump(values: Mapping[str, Any], stream: TextIO) -> None:
    yaml.dump(values, stream, _Dumper, sort_keys=False, allow_unicode=True)


def _fault(problem: str, mark: Any = None) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._level = self._deepest = self._values = self._characters = 0
        self._extents: dict[yaml.Node, tuple[int, int, int]] = {}  # of each whole node: values, characters, levels

    def scan_to_next_token(self) -> None:
        """YAML forbids tabs only as indentation, but PyYAML everywhere."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            indents = self._starts_line()
            while self.peek() in " \t":
                self.forward()
            if indents and self.peek() not in "#\r\n\0":
                raise _fault("it is indented with a tab. YAML takes only spaces there", self.get_mark())
            super().scan_to_next_token()
        if self.prefix(3) == "```":
            raise _fault("remove the code fence (```)", self.get_mark())

    def scan_plain(self) -> Any:
        starts_line, token = self._starts_line(), super().scan_plain()
        if starts_line and _NO_BREAK_SPACE.match(token.value):
            raise _fault("there is a no-break space where YAML needs a plain one", token.start_mark)
        if _CURLY_QUOTED.fullmatch(token.value):
            logger.warning('The curly quotes of %s are part of the text. Only straight ones (") quote.', token.value)
        return token

    def _starts_line(self) -> bool:
        """Whether all before this place on its line is indentation."""
        return not self.flow_level and not self.buffer[self.pointer - self.column : self.pointer].strip()

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for, since a few lines of them can stand for gigabytes."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        mark, outer = event.start_mark, (self._values, self._characters, self._deepest)
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._extents:
                raise _fault("an alias stands inside its own anchor", mark)
            self._count(*self._extents[node], mark)
            return node
        self._deepest = 0
        self._count(1, len(getattr(event, "value", "")), 1, mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        self._extents[node] = self._values - outer[0], self._characters - outer[1], self._deepest - self._level
        self._deepest = max(self._deepest, outer[2])
        _check(node)
        return node

    def _count(self, values: int, characters: int, levels: int, mark: Any) -> None:
        self._values, self._characters = self._values + values, self._characters + characters
        self._deepest = max(self._deepest, self._level + levels)
        if self._deepest > MOST_LEVELS:
            raise _fault(f"it is nested more than {MOST_LEVELS} deep", mark)
        if self._values > MOST_VALUES or self._characters > MOST_BYTES:
            limits = f"{MOST_VALUES:,} values or {MOST_BYTES:,} characters"
            raise _fault(f"it holds more than {limits}, counting what its aliases stand for", mark)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        whole = node.tag.endswith("int")
        number = self.construct_yaml_int(node) if whole else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelt = _SpeltInt(number) if whole else _SpeltFloat(number)
        spelt.spelling = node.value
        return spelt


def _check(node: yaml.Node) -> None:
    if node.tag.removeprefix(_TAG) not in (*_SCALARS, "str", "seq", "map", "merge"):
        raise _fault(f"the tag {node.tag.replace(_TAG, '!!')} is not allowed; write a plain value", node.start_mark)
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                raise _fault(f"the key {key.value!r} is repeated from line {lines[key.value]}", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote line breaks, so that templates are legible, and anything that would not be read back as this text."""
        quoted = re.search("[\n\x85\u2028\u2029]", text) or is_scalar(text) or _CURLY_QUOTED.fullmatch(text)
        return self.represent_scalar(f"{_TAG}str", text, '"' if quoted else None)

    def represent_spelt(self, number: Spelt) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + ("int" if isinstance(number, int) else "float"), number.spelling)


_Loader.yaml_implicit_resolvers = {
    None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in (_SCALARS | {"merge": "<<"}).items()]
}
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(f"(?:{_SCALARS['float']})$"), None)
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(_SpeltInt, _Dumper.represent_spelt)
_Dumper.add_representer(_SpeltFloat, _Dumper.represent_spelt)
