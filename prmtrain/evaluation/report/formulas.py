"""Showing the text of problems and steps in HTML, with LaTeX as MathML, which browsers draw without a script."""

import html
import re
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markupsafe import Markup, escape

# A dollar opens a formula only before a non-space, and closes one only after a non-space and not before a digit.
_FORMULA = re.compile(
    r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)"
    r"|(\\begin\{(?:align|equation|gather)\*?\}.{1,2000}?\\end\{(?:align|equation|gather)\*?\})"
    r"|(?<![\\$])\$(?![\s<])((?:\\.|[^$\\\n]){1,2000}?)(?<!\s)\$(?![\d<])"
    r"|(\\boxed\{(?:[^{}]|\{[^{}]{0,200}\}){1,200}\})",
    re.DOTALL,
)
_TAG = re.compile(r"math|m(?!action|glyph)[a-z]+")
_ATTRIBUTES = {"display", "mathvariant", "stretchy", "fence", "form", "width", "linethickness", "notation", "accent"}
_ENTITY = re.compile(r"&#x[0-9A-Fa-f]+;")


def rich_text(text: str) -> Markup:
    """Return text as HTML in which formulas are MathML and everything else is escaped."""
    parts, at = [], 0
    for match in _FORMULA.finditer(text):
        parts += [escape(text[at : match.start()]), _formula(match)]
        at = match.end()
    return Markup().join([*parts, escape(text[at:])])


def _formula(match: re.Match[str]) -> Markup:
    assert match.lastindex is not None
    latex = re.sub(r"\\(begin|end)\{aligned\}", r"\\\1{align*}", match[match.lastindex])
    latex = re.sub(r"(?<!\\)%", r"\\%", latex)  # a per cent sign, not a comment
    try:
        return _markup(convert_to_element(latex, display="block" if match.lastindex in (1, 2, 4) else "inline"))
    except Exception:  # the converter's errors share no base class; the source is then shown as it is
        return escape(match[0])


def _markup(element: Element) -> Markup:
    """Return a MathML tree as HTML, with only harmless tags and attributes. The converter itself escapes nothing."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), element.text or "")
    inner = escape(text) + Markup().join(map(_markup, element))
    if not _TAG.fullmatch(element.tag):
        return inner
    kept = [Markup(' {}="{}"').format(name, value) for name, value in element.attrib.items() if name in _ATTRIBUTES]
    return Markup("<{0}{1}>{2}</{0}>").format(element.tag, Markup().join(kept), inner)
