"""Whom a run protects, and from whom, in words."""

from fedgd.privacy.mechanism import Mechanism

ADVERSARIES = {
    "local": "anyone, the server included, who sees every message and who sent it",
    "central": "anyone who sees the models; the server sees un-noised messages and is trusted",
    "distributed": "a server that sees only each round's secure sum, and who took part",
}


def neighbours(mechanism: Mechanism) -> str:
    if mechanism.terms.unit == "record":
        return "adding or removing one record"
    if mechanism.replaces:
        return "replacing all of one client's data"
    if mechanism.secret_cohort:
        return "adding or removing one client"
    return "replacing one client's gradients by zero"


def statement(mechanism: Mechanism, seeded: bool, repeats: int, quorum: int) -> list[str]:
    """The claim first, then each thing that it rests on or leaves out."""
    terms = mechanism.terms
    if not mechanism.account.release.multiplier:
        return ["No noise is added, so nothing is protected and no finite ε holds."]
    lines = [
        f"Protects each {terms.unit} ({neighbours(mechanism)}) from {ADVERSARIES[terms.trust]}.",
        "Public: the number of clients, their sizes, and every setting of the scenario.",
    ]
    if mechanism.hides_cohort:
        lines.append("Who took part in each round must stay secret, so it is not reported.")
    if quorum:
        lines.append(
            f"Each round needs {quorum} honest clients. The secure sum is modelled, not run."
        )
    if seeded:
        lines.append("With a seed the noise can be recomputed, so this run only simulates ε.")
    if repeats > 1:
        lines.append(f"ε is for the saved repeat; the other {repeats - 1} are outside ε.")
    return lines
