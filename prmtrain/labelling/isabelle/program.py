"""The engine that runs the `isabelle` program: one `isabelle build` for each theorem.

Every claim is left as `sorry`, so that the later ones may assume it, after `Judge.thy` has tried it and written a
verdict to a file. The theory is written afresh from the theorem's terms, so no command in a proof is ever run.
"""

import os
import re
import shutil
import subprocess
import tempfile
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from prmtrain.errors import InputError
from prmtrain.labelling.isabelle.syntax import in_isabelle_symbols
from prmtrain.labelling.isabelle.theory import AFTER_OPAQUE, NOT_A_CLAIM, Theorem
from prmtrain.labelling.verdicts import Verdict, together

_ATTEMPTS = 23  # Judge.thy's methods on a claim and on its negation, and Quickcheck
_LONGEST_ATTEMPT_MS = 10_000
_VERDICT = re.compile(r"(valid|invalid) (.+)\n|unknown\n")


def find_program() -> str:
    if (program := shutil.which("isabelle")) is None:
        raise InputError(
            "--engine isabelle needs the `isabelle` program on the PATH. Install it from https://isabelle.in.tum.de, "
            "or use --engine z3."
        )
    return program


def program_version(program: str) -> str:
    result = subprocess.run([program, "version"], capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise InputError(f"`{program} version` failed: {result.stderr.strip() or result.returncode}")
    return result.stdout.strip()


def check(theorem: Theorem, program: str, seconds: float) -> list[Verdict]:
    """Return Isabelle's verdict on each step.

    `seconds` only sets how long each attempt on a claim may take. The runner ends the program if it overruns.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder, claims = Path(scratch), sum(len(step.terms) for step in theorem.steps)
        attempt_ms = int(min(_LONGEST_ATTEMPT_MS, max(1000, 1000 * seconds / _ATTEMPTS / max(claims, 1))))
        for name, text in session(theorem, f"PRMTrain_{os.getpid()}", attempt_ms).items():
            (folder / name).write_text(text, encoding="utf-8")
        # -c, since a session that is up to date would not run, and so write no verdicts.
        result = subprocess.run(
            [program, "build", "-c", "-D", scratch],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        return read_verdicts(theorem, folder, result.returncode, result.stdout.replace(scratch, "."))


def session(theorem: Theorem, name: str, attempt_ms: int) -> dict[str, str]:
    """Return the files of the Isabelle session that checks the theorem, by name."""
    libraries = sorted({"HOL-Library", *(path.partition(".")[0] for path in theorem.imports if "." in path)} - {"HOL"})
    root = [
        f"session {name} = HOL +",
        "  options [quick_and_dirty, document = false, threads = 1]",
        f"  sessions {_quoted(libraries)}",
        "  theories Claims",
    ]
    return {
        "ROOT": "\n".join(root) + "\n",
        "Judge.thy": files(__package__).joinpath("Judge.thy").read_text(encoding="utf-8"),
        "Claims.thy": in_isabelle_symbols(_theory(theorem, attempt_ms)),
    }


def read_verdicts(theorem: Theorem, folder: Path, status: int, output: str) -> list[Verdict]:
    """Return the verdicts that a build wrote in `folder`, given its exit status and output.

    After an error in the theory, such as one of syntax or type, no verdict is trusted. FoVer drops such proofs.
    """
    if status:
        errors = [line.removeprefix("***").strip() for line in output.splitlines() if line.startswith("***")]
        detail = " ".join(errors)[:500] or f"isabelle ended with status {status}: {output.strip()[-300:]}"
        return [Verdict(None, "rejected_by_isabelle" if errors else "crash", detail)] * len(theorem.steps)
    verdicts = []
    for index, step in enumerate(takewhile(lambda step: step.kind != "opaque", theorem.steps)):
        parts = [_read_verdict(folder / f"verdict_{index}_{part}") for part in range(len(step.terms))]
        verdicts.append(together(parts) if step.kind == "claim" else NOT_A_CLAIM)
    return verdicts + [AFTER_OPAQUE] * (len(theorem.steps) - len(verdicts))


def _read_verdict(path: Path) -> Verdict:
    found = _VERDICT.fullmatch(path.read_text(encoding="utf-8", errors="replace")) if path.exists() else None
    if found is None:
        return Verdict(None, "crash", "Isabelle wrote no verdict")
    if found[1] is None:
        return Verdict(None, "undecided", "it was neither proved nor refuted in time")
    if found[1] == "valid":
        return Verdict(True, detail=f"proved by {found[2]}")
    return Verdict(False, "does_not_follow", f"refuted by {found[2]}")


def _theory(theorem: Theorem, attempt_ms: int) -> str:
    """Return a theory that states the theorem and runs `Judge.thy` on each claim."""
    lines = ["theory Claims", f"  imports {_quoted(['Judge', *theorem.imports])}", "begin", theorem.context, "theorem"]
    if theorem.variables:
        lines.append(f"  fixes {_variables(theorem.variables)}")
    if theorem.assumptions:
        lines.append(f"  assumes {_quoted(theorem.assumptions)}")
    lines += [f"  shows {_quoted(theorem.goals)}", "proof -"]
    facts = ["assms"] if theorem.assumptions else []
    for index, step in enumerate(takewhile(lambda step: step.kind != "opaque", theorem.steps)):
        if step.variables:
            lines.append(f"  obtain {_variables(step.variables)} where step_{index}: {_quoted(step.terms)} sorry")
            facts.append(f"step_{index}")
            continue
        names = [f"step_{index}_{part}" for part in range(len(step.terms))]
        for part, term in enumerate(step.terms):
            lines.append(f"  have {names[part]}: {_quoted([term])}" + (f" using {' '.join(facts)}" if facts else ""))
            if step.kind == "claim":
                lines.append(
                    f'    ML_val \\<open>Judge.run "verdict_{index}_{part}" {attempt_ms} @{{Isar.state}}\\<close>'
                )
            lines.append("    sorry")
        facts += names
    return "\n".join([*lines, "  oops", "end", ""])


def _variables(variables: tuple[tuple[str, str | None], ...]) -> str:
    return " and ".join(name if kind is None else f"{name} :: {_quoted([kind])}" for name, kind in variables)


def _quoted(texts: list[str] | tuple[str, ...]) -> str:
    """Return the texts in quotes. A quote or a stray backslash becomes `?`, so that no text can end its quotes."""
    return " ".join('"' + re.sub(r'"|\\(?!<)', " ? ", text) + '"' for text in texts)
