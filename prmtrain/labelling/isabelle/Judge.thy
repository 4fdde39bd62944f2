theory Judge
  imports Complex_Main "HOL-Library.Code_Target_Numeral" "HOL-Library.Sum_of_Squares"
begin

text \<open>Decides the pending claim from the facts that it uses, and writes the verdict to a file.\<close>

ML \<open>
structure Judge =
struct

val methods =
  ["auto", "simp", "blast", "fastforce", "force", "eval", "presburger", "sos", "arith", "linarith",
   "(auto simp: field_simps)"];

fun proves ctxt limit facts prop name =
  let
    fun tactic context =
      ALLGOALS (Method.insert_tac context facts) THEN
      NO_CONTEXT_TACTIC context
        (Method.evaluate (#1 (Method.read_closure_input context (Input.string name))) context []) THEN
      COND Thm.no_prems all_tac no_tac;
    fun prove () = Goal.prove ctxt [] [] prop (fn {context, ...} => tactic context);
  in can (Timeout.apply limit prove) () end;

fun run file milliseconds toplevel =
  let
    val limit = Time.fromMilliseconds milliseconds;
    val state = Toplevel.proof_of toplevel;
    val {context = ctxt, facts, goal} = Proof.goal state;
    val claim = Logic.get_goal (Thm.prop_of goal) 1;
    fun method_for prop = find_first (proves ctxt limit facts prop) methods;
    fun refutation () =
      (case try HOLogic.dest_Trueprop claim of
        SOME body => method_for (HOLogic.mk_Trueprop (HOLogic.mk_not body))
      | NONE => NONE);
    (*Quickcheck gives an open type a few elements, and would so refute a true sum*)
    fun counterexample () =
      null (Term.add_tfrees claim []) andalso
        (case try (Timeout.apply limit (Quickcheck.quickcheck [] 1)) (Proof.refine_insert facts state) of
          SOME (SOME (genuine, _)) => genuine
        | _ => false);
    val verdict =
      (case method_for claim of
        SOME name => "valid " ^ name
      | NONE =>
          (case refutation () of
            SOME name => "invalid " ^ name
          | NONE => if counterexample () then "invalid quickcheck" else "unknown"));
  in File.write (Path.basic file) (verdict ^ "\n") end;

end;
\<close>

end
