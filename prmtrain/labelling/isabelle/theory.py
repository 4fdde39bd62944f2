"""Theorems out of a theory's text. A proof is cut into steps, each a claim without its justification, as in FoVer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from prmtrain.errors import InputError, brief
from prmtrain.labelling.isabelle.syntax import Token, tokenize, written
from prmtrain.labelling.verdicts import Verdict

THEOREMS = ("theorem", "lemma", "corollary", "proposition")
THESIS = "?thesis"
NOT_A_CLAIM = Verdict(None, "not_a_claim")
AFTER_OPAQUE = Verdict(None, "outside_fragment", "the proof has cases, blocks or assumptions of its own")

_CLAIMS = ("have", "show", "hence", "thus")
_CHAINING = ("then", "from", "with", "moreover", "ultimately", "also", "finally")
_NAMING = ("obtain", "define")
_OTHERS = ("let", "note", "assume", "presume", "fix", "case", "next", "consider", "interpret", "{", "}")
_JUSTIFICATIONS = ("sledgehammer", "sorry", "by", "apply", "done", "proof", ".", "..", "try", "try0")
_ENDINGS = ("sledgehammer", "sorry", "done", ".", "..")
_PARTS = {
    "fixes": "fixes",
    "for": "fixes",
    "assumes": "assumes",
    "if": "assumes",
    "defines": "assumes",
    "shows": "shows",
}
_SPECIFICATIONS = (
    *("definition", "abbreviation", "consts", "axiomatization", "fun", "function", "primrec", "inductive"),
    *("datatype", "record", "type_synonym", "locale", "context"),
)
_PROSE = ("text", "txt", "chapter", "section", "subsection", "subsubsection", "paragraph")


@dataclass(frozen=True)
class ProofStep:
    """One step of a proof, of one of four kinds.

    A `claim` is checked. The terms of a `given` step, such as `obtain`, are only assumed. An `aside` changes no fact.
    After an `opaque` step, such as `assume`, it is not known what holds.
    """

    text: str
    kind: Literal["claim", "given", "aside", "opaque"]
    terms: tuple[str, ...] = ()
    variables: tuple[tuple[str, str | None], ...] = ()  # the names that it brings in, with their types


@dataclass(frozen=True)
class Theorem:
    """A theorem's statement, as text and taken apart, and the steps of its proof."""

    statement: str
    variables: tuple[tuple[str, str | None], ...]
    assumptions: tuple[str, ...]
    goals: tuple[str, ...]
    steps: tuple[ProofStep, ...] = ()
    imports: tuple[str, ...] = ()
    context: str = ""  # the definitions and the like that come before it
    line: int = 1


def read_theory(text: str) -> list[Theorem]:
    """Return the theorems of a text, with or without a `theory` header. One with no `proof ... qed` has no steps."""
    tokens = _without_prose(tokenize(text))
    imports: tuple[str, ...] = ()
    if tokens and tokens[0].word == "theory":
        begin = _first(tokens, ("begin",))
        imports = tuple(token.term or token.word for token in tokens[3:begin])
        tokens = tokens[begin + 1 : -1 if tokens[-1].word == "end" else None]
    starts = [at for at, token in enumerate(tokens) if token.word in THEOREMS]
    if not starts:
        raise InputError("there is no `theorem` or `lemma`")
    theorems, context = [], tokens[: starts[0]]
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        theorem, rest = _theorem(tokens[start:end], text)
        theorems.append(replace(theorem, imports=imports, context=written(context, text)))
        context += rest
    return theorems


def read_steps(text: str, *, first: bool) -> list[ProofStep]:
    """Return the steps in a piece of a proof, such as one of FoVer's `solution_steps`."""
    tokens = _without_prose(tokenize(text))
    if first and [token.word for token in tokens[:2]] == ["proof", "-"]:
        del tokens[:2]
    return list(_steps(tokens[: _closing_qed(tokens)], text))


def _theorem(tokens: list[Token], text: str) -> tuple[Theorem, list[Token]]:
    """Return the theorem with its steps, and the tokens that follow its proof."""
    end = _first(tokens, (*_JUSTIFICATIONS, "using", "unfolding", "oops"))
    theorem = _statement(tokens[:end], text)
    opening = end + _first(tokens[end:], ("proof",))
    if opening == len(tokens):
        return theorem, tokens[end + _first(tokens[end:], _SPECIFICATIONS) :]
    body = tokens[opening + 1 :]
    if (closing := _closing_qed(body)) == len(body):
        raise InputError(f"the proof that opens on line {tokens[opening].line} has no `qed`")
    first = _first(body[:closing], (*_CLAIMS, *_CHAINING, *_NAMING, *_OTHERS))
    steps = list(_steps(body[first:closing], text))
    if [token.word for token in body[:first]] not in ([], ["-"]):  # a method such as `induct` changes the goal
        steps.insert(0, ProofStep(written([tokens[opening], *body[:first]], text), "opaque"))
    return replace(theorem, steps=tuple(steps)), body[closing + 1 :]


def _statement(tokens: list[Token], text: str) -> Theorem:
    """Read `fixes ... assumes ... shows ...` as a theorem without steps."""
    parts: dict[str, list[Token]] = {"": [], "fixes": [], "assumes": [], "shows": []}
    part = ""
    for token in tokens[1:]:
        if token.word in _PARTS:
            part = _PARTS[token.word]
            parts[part].append(replace(token, word="and"))
        else:
            parts[part].append(token)
    where = f"the theorem on line {tokens[0].line}"
    goals, assumptions = _terms(parts["shows"] or parts[""]), _terms(parts["assumes"])
    stray = parts["shows"] and any(token.term is not None for token in parts[""])  # a misspelt `assumes`
    if goals is None or assumptions is None or stray:
        raise InputError(f"{where} must be `fixes ... assumes ... shows ...`, with its terms in quotes")
    if not goals:
        raise InputError(f"{where} shows nothing")
    return Theorem(written(tokens, text), _variables(parts["fixes"]), assumptions, goals, line=tokens[0].line)


def _steps(tokens: list[Token], text: str) -> Iterator[ProofStep]:
    """Cut the body of a proof into steps. An inner proof stays with the step that it proves."""
    start, depth, complete = 0, 0, False
    for at, token in enumerate(tokens):
        opens = token.word in (*_CLAIMS, *_NAMING, *_OTHERS)
        ended = at > 0 and tokens[at - 1].word in _ENDINGS and token.word not in ("[", "(", *_JUSTIFICATIONS)
        if not depth and (ended or (complete and (opens or token.word in _CHAINING))):
            yield _step(tokens[start:at], text)
            start, complete = at, False
        complete |= opens or token.word in _JUSTIFICATIONS
        depth += (token.word == "proof") - (token.word == "qed")
    if tokens:
        yield _step(tokens[start:], text)


def _step(tokens: list[Token], text: str) -> ProofStep:
    """Return the tokens as a step. Whatever might hide a claim makes it opaque."""
    at = _first(tokens, (*_CLAIMS, *_NAMING, *_OTHERS))
    words = [token.word for token in tokens]
    if words.count("proof") > words.count("qed"):  # the steps that follow belong to an inner proof
        return ProofStep(written(tokens, text), "opaque")
    if at == len(tokens):  # with a term in it, it is a claim whose command is misspelt
        return ProofStep(written(tokens, text), "aside" if all(words) else "opaque")
    if "proof" not in words and (words.count("by") > 1 or _runs_on(tokens)):  # it has swallowed such a claim
        return ProofStep(written(tokens, text), "opaque")
    command, nested = tokens[at].word, "proof" in words
    end = at + _first(tokens[at:], _JUSTIFICATIONS)
    shown = written(tokens if nested else tokens[:end], text)
    body = tokens[at + 1 : end]
    body = body[: _first(body, ("using", "unfolding"))]
    if command in _CLAIMS and (terms := _terms(body)):
        return ProofStep(shown, "given" if nested else "claim", terms)  # a label would also cover the inner proof
    where = _first(body, ("where",))
    if command in _NAMING and (terms := _terms(body[where + 1 :])):
        return ProofStep(shown, "given", terms, _variables(body[:where]))
    harmless = command in ("let", "note") and THESIS not in shown
    return ProofStep(shown, "aside" if harmless else "opaque")


def _runs_on(tokens: list[Token]) -> bool:
    """Return whether a term follows `by`, outside the brackets in which a method has its arguments."""
    depth = 0
    for token in tokens[_first(tokens, ("by",)) :]:
        depth += (token.word in ("(", "[")) - (token.word in (")", "]"))
        if not depth and (token.term is not None or token.word == THESIS):
            return True
    return False


def _terms(tokens: list[Token]) -> tuple[str, ...] | None:
    """Return the terms of `name: "a" "b" and "c"`, or None if there is anything else."""
    terms = []
    for group in _groups(tokens):
        colon = _first(group, (":",))
        if colon < len(group) and any(token.term is not None for token in group[:colon]):
            return None
        for token in group[colon + 1 :] if colon < len(group) else group:
            if token.term is None and token.word not in (THESIS, "True", "False"):
                return None
            terms.append(token.word if token.term is None else token.term)
    return tuple(terms)


def _variables(tokens: list[Token]) -> tuple[tuple[str, str | None], ...]:
    """Return the names in `x y :: nat and z`, each with its type or None."""
    variables: list[tuple[str, str | None]] = []
    for group in _groups(tokens):
        colons = _first(group, ("::",))
        kind = " ".join(token.term or token.word for token in group[colons + 1 :]).strip() or None
        for token in group[:colons]:
            if not token.word[:1].isalpha():
                raise InputError(f"{brief(token.term or token.word)} on line {token.line} is not a variable's name")
            variables.append((token.word, kind))
    return tuple(variables)


def _groups(tokens: list[Token]) -> list[list[Token]]:
    """Split the tokens at each `and`."""
    groups: list[list[Token]] = [[]]
    for token in tokens:
        if token.word == "and":
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _first(tokens: list[Token], words: tuple[str, ...]) -> int:
    """Return the place of the first of the words, or the length if there is none."""
    return next((at for at, token in enumerate(tokens) if token.word in words), len(tokens))


def _closing_qed(tokens: list[Token]) -> int:
    """Return the place of the `qed` or `oops` that ends this proof's body, or the length if there is none."""
    depth = 0
    for at, token in enumerate(tokens):
        depth += (token.word == "proof") - (token.word == "qed")
        if depth < 0 or token.word == "oops":
            return at
    return len(tokens)


def _without_prose(tokens: list[Token]) -> list[Token]:
    """Return the tokens without the commands that only hold prose, such as `text`."""
    prose = {at for at, token in enumerate(tokens[:-1]) if token.word in _PROSE and tokens[at + 1].term is not None}
    return [token for at, token in enumerate(tokens) if at not in prose and at - 1 not in prose]
