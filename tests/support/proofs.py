"""A small Isabelle theory and a chain of implications."""

THEORY = """theorem example:
    (* Three boxes (* of four *) pens; "have" and qed mean nothing here. *)
    assumes "(boxes::nat) = 3"
        and "(pens::nat) = boxes * 4" \\<comment> \\<open>thus\\<close>
    shows "pens = 13"
proof -
    have "pens = 3 * 4" using assms
        sledgehammer
    (* A slip. *)
    then have "pens = 13" by simp
    thus ?thesis sorry
qed
"""


def problem(hypothesis, *facts):
    numbered = "\n".join(f"fact{number}: {fact}" for number, fact in enumerate(facts, 1))
    return f"$hypothesis$: {hypothesis}\n\n$context$:\n{numbered}"


CHAIN = problem("{C}", "{A}", "{A} -> {B}", "{B} -> {C}")
