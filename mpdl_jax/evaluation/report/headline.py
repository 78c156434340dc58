"""The report's findings in one sentence, and the one thing to do next."""

from collections.abc import Sequence

from mpdl_jax.evaluation.report.verdict import Advice, Finding

SENSE = {
    "good": "Many of the replies make sense",
    "mixed": "Only some of the replies make sense",
    "bad": "The replies do not seem to make sense",
    "unknown": "The sense of the replies was not measured",
}
STYLE = {"good": "they have the style", "mixed": "they have the style in part", "bad": "they lack the style"}
RIVAL = {"good": "they beat a prompt", "mixed": "they do not clearly beat a prompt", "bad": "a prompt does better"}
WORST_FIRST = ("bad", "mixed", "unknown", "good")
CHAT = Advice("Talk to the model.", "mpdl chat .")


def headline(findings: Sequence[Finding]) -> str:
    """The findings are those of `verdict`, in its order."""
    said = [
        (one.mood, own[one.mood]) for own, one in zip((SENSE, STYLE, RIVAL), findings, strict=False) if one.mood in own
    ]
    (*_, before, last), clauses = [mood == "good" for mood, _ in said], [clause for _, clause in said]
    return f"{', '.join(clauses[:-1])}, {'and' if before == last else 'but'} {clauses[-1]}."


def next_step(findings: Sequence[Finding]) -> Advice:
    """The worst finding's advice. Where that is no command, the command is to see for oneself."""
    ordered = sorted(findings, key=lambda finding: WORST_FIRST.index(finding.mood))
    advice = next(
        (one.advice for one in ordered if one.advice.command or (one.advice.text and one.mood != "unknown")), CHAT
    )
    return advice if advice.command else Advice(f"{advice.text} First see for yourself how it talks.", CHAT.command)
