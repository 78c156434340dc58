"""What the scores and the training log say, in plain words. The thresholds are rules of thumb of ours."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mpdl_jax.evaluation.metrics.scorer import COLUMNS, Scores
from mpdl_jax.evaluation.predictions import Row
from mpdl_jax.evaluation.report.figures import Log
from mpdl_jax.evaluation.summary import number
from mpdl_jax.runs.best import STYLE, held_out_losses, rank
from mpdl_jax.settings.config import Config, samples

RELEVANT = 60  # People's replies on SDGC score 63.
IN_STYLE, PARTLY_IN_STYLE = 75, 50  # People's replies on SDGC score 81.
MOST_COPIES, COLLAPSED_SHARE, LEAST_REPLIES = 25, 0.5, 5
LOSS_CHANGE = 0.02  # Of the held-out loss. Less is noise.
EARLIER = 0.8  # The last loss is compared with one from at most this share of the steps.
TRAINING = "Did training go well?"


class Advice(NamedTuple):
    text: str = ""
    command: str = ""  # For the run's folder, so that it holds no path.


class Finding(NamedTuple):
    question: str
    answer: str
    mood: Literal["good", "mixed", "bad", "unknown"]
    reason: str
    advice: Advice = Advice()


JUDGED = Advice("Let the judge of relevance read the replies.", "mpdl evaluate . --set evaluation.relevance=true")


def verdict(scores: Scores, rows: Sequence[Row], log: Log, prompted: Scores | None, config: Config) -> list[Finding]:
    """About the replies in the target style. `prompted` are the prompted base's scores on the same contexts."""
    replies = [text for row in rows for text in row.predictions[1][:1]]
    collapse = _collapse(replies)
    sense, style = _sense(scores, collapse, config), _style(scores, config)
    training = _training(scores["step"], log, collapse, config)
    if not scores["step"] or collapse:  # Nothing else helps before that is mended.
        sense, style = sense._replace(advice=Advice()), style._replace(advice=Advice())
    if scores["generation"].get("prompted"):  # Then these are the baseline's own replies.
        return [sense._replace(advice=Advice()), style._replace(advice=Advice())]
    rival = (
        _against_the_teacher(scores["rival"], config) if "rival" in scores else _against_the_prompt(scores, prompted)
    )
    return [sense, style, rival, training]


def _collapse(replies: Sequence[str]) -> str | None:
    if len(replies) >= LEAST_REPLIES:
        ((_, count),) = Counter(reply.strip().lower() for reply in replies).most_common(1)
        if count > COLLAPSED_SHARE * len(replies):
            return f"{count} of the {len(replies)} styled replies are one and the same."
    return None


def _sense(scores: Scores, collapse: str | None, config: Config) -> Finding:
    question, own, baselines = "Do the replies make sense?", scores["s1"], scores["floors"]["s1"]
    better_base = Advice("Sense comes mostly from the base model, so try a larger chat model as --base-model.")
    if collapse:
        return Finding(question, "No", "bad", collapse)
    if own["copy_rate"] > MOST_COPIES:
        reason = f"{own['copy_rate']:.0f}% of them only repeat the message."
        return Finding(question, "Often not", "bad", reason, _more_candidates(config))
    if "relevance" not in own:
        reason, advice = "No judge has read them.", Advice(scores["left_out"]) if "left_out" in scores else JUDGED
        if "bleu1_lift" in own:
            if scores["intervals"]["s1"]["bleu1_lift"][0] <= baselines.get("random_line", {}).get("bleu1_lift", 0):
                reason += (
                    " Going by the words that they share with the right replies, they are no better than a random line."
                )
                return Finding(question, "There is no sign of it", "bad", reason, advice)
            reason += " Going by the words that they share with the right replies, they are better than a random line."
        return Finding(question, "Not measured", "unknown", reason, advice)
    named = {"random_line": "a random line in the style", "echo": "an echo", "human": "the references"}
    beside = ", ".join(
        f"{baselines[key]['relevance']:.0f} for {name}" for key, name in named.items() if key in baselines
    )
    reason = f"A judge scores their relevance at {own['relevance']:.0f} of 100, against {beside}."
    if scores["intervals"]["s1"]["relevance"][0] <= baselines.get("random_line", {}).get("relevance", 0):
        return Finding(question, "No", "bad", f"{reason} That is no clear lead over a random line.", better_base)
    if own["relevance"] < RELEVANT:
        return Finding(question, "Only some", "mixed", reason, better_base)
    return Finding(question, "Many do", "good", f"{reason} The judge is lenient, so read the replies too.")


def _longer(config: Config) -> Advice:
    return Advice(
        "Train twice as long.", f"mpdl train . --steps {2 * max(config.training.steps, config.method.freeze_steps, 1)}"
    )


def _more_candidates(config: Config) -> Advice:
    generation = config.generation
    if generation.rerank >= 8 or not samples(generation.reply):
        return _longer(config)
    return Advice("Choose among more replies.", "mpdl evaluate . --set generation.rerank=8")


def _style(scores: Scores, config: Config) -> Finding:
    own, real = scores["s1"], scores["floors"]["s1"].get("random_line", {})
    question, judges = "Do they have the style?", [name for name in ("svm", "bert") if name in own]
    found = [
        f"the {COLUMNS[name]} judge finds the style in {own[name]:.0f}% of them"
        + (f", and in {real[name]:.0f}% of real lines" if name in real else "")
        for name in judges
    ]
    reason = f"T{'; '.join(found)[1:]}."
    if scores.get("s0") and (plain := 100 - scores["s0"]["svm"]) >= own["svm"]:
        reason += f" The SVM finds as much of it in the everyday replies: {plain:.0f}%."
    elif (least := min(own[name] for name in judges)) >= IN_STYLE:
        return Finding(question, "Yes", "good", reason)
    elif least >= PARTLY_IN_STYLE:
        return Finding(question, "Partly", "mixed", reason, _more_candidates(config))
    more_text = Advice("Give more style text, or better, pairs of sentences as --transfer.")
    return Finding(question, "No", "bad", reason, _longer(config) if config.data.transfer else more_text)


def _against_the_teacher(rival: Scores, config: Config) -> Finding:
    question, scores = "Is it better than its teacher under a prompt?", rival["s1"]
    each = f"its best of {rival['rerank']} replies" if rival["rerank"] > 1 else "one reply"
    reason = f"The teacher is {rival['teacher']}. Each gave {each} to {rival['contexts']} held-out messages. "
    reason += " ".join(
        f"In {COLUMNS[name]} this model scores {number(both['ours'])} and the teacher {number(both['teacher'])}."
        for name, both in scores.items()
    )
    won, lost = (
        " and ".join(COLUMNS[name] for name, both in scores.items() if min(sign * end for end in both["lead"]) > 0)
        for sign in (1, -1)
    )
    if won and lost:
        return Finding(question, f"In part: it wins in {won}, and the teacher in {lost}", "mixed", reason)
    if won:
        return Finding(question, f"Yes, it wins in {won}", "good", reason)
    if lost:
        return Finding(question, f"No, the teacher wins in {lost}", "bad", reason, _longer(config))
    return Finding(question, "Neither wins", "mixed", f"{reason} No difference is beyond chance.")


def _against_the_prompt(scores: Scores, prompted: Scores | None) -> Finding:
    question = "Is it better than prompting the base?"
    if prompted is None:
        advice = Advice(
            "If the base is a chat model, give the training command's options to experiments/ablate.py --prompted. "
            "Then run mpdl report on this folder."
        )
        return Finding(question, "Not measured", "unknown", "The run holds no scores of a prompted base.", advice)
    sides = dict(_sides(scores, prompted))
    reason = " ".join(
        f"In {COLUMNS[name]} it scores {number(scores['s1'][name])} and the prompt {number(prompted['s1'][name])}."
        for name in sides
    )
    own, other = (each["generation"].get("rerank", 1) for each in (scores, prompted))
    if own != other:
        reason += f" That is no even match: it gave its best of {own} replies, and the prompt its best of {other}."
    if {1, -1} <= {*sides.values()}:
        return Finding(question, "In part", "mixed", reason)
    if 1 in sides.values():
        return Finding(question, "Yes", "good", reason)
    if -1 in sides.values():
        return Finding(question, "No", "bad", reason, Advice("For this style, consider a prompt in place of training."))
    return Finding(question, "They are level", "mixed", f"{reason} The 95% intervals overlap.")


def _sides(ours: Scores, theirs: Scores) -> Iterator[tuple[str, int]]:
    """1 where our interval lies wholly above theirs, and -1 where below."""
    own, other = ours["intervals"]["s1"], theirs["intervals"]["s1"]
    for name in ("relevance", "svm", "bert"):
        if name in own and name in other:
            yield name, (own[name][0] > other[name][1]) - (own[name][1] < other[name][0])


def _training(step: int, log: Log, collapse: str | None, config: Config) -> Finding:
    from_the_start = config.method.dual == "none" or config.has_styled_replies
    dual_after = 0 if from_the_start else config.method.freeze_steps
    if not step:
        answer = "It has not trained further" if config.model.init_from else "It is untrained"
        return Finding(
            TRAINING, answer, "bad", "These are the scores of step 0.", _longer(config)._replace(text="Train it.")
        )
    if collapse:
        advice = Advice(
            "Train anew with a lower training.learning_rate, or evaluate an earlier checkpoint with --step."
        )
        return Finding(TRAINING, "It collapsed", "bad", "Its replies no longer depend on the message.", advice)
    if step <= dual_after:
        reason = f"Styled replies are trained only after step {dual_after}, and these are from step {step}."
        return Finding(TRAINING, "It has not begun on the style", "bad", reason, _longer(config))
    found = _held_out_loss(step, log, config)
    if not (any(STYLE in row for row in log) or config.data.transfer) and found.mood != "unknown":
        reason = "No style text was held out, so the held-out loss says nothing about the style."
        return Finding(TRAINING, "Cannot tell", "unknown", reason)
    return found


def _held_out_loss(step: int, log: Log, config: Config) -> Finding:
    """About the whole run, also where an earlier `step` was scored."""
    losses = held_out_losses(log)
    last = max(losses, default=0)
    before = max((at for at in losses if at <= EARLIER * last), default=0)
    if not before:
        reason = "It takes two measurements of the held-out loss, some way apart, and this run lacks them."
        return Finding(TRAINING, "Cannot tell", "unknown", reason)

    def change(since: int) -> str:
        return f"The held-out loss went from {losses[since]:.2f} at step {since} to {losses[last]:.2f} at step {last}."

    best = min(losses, key=lambda at: rank(config, at, losses[at]))
    if losses[last] > (1 + LOSS_CHANGE) * losses[best]:
        advice = Advice("These replies are from the best step. More training text would help.")
        if step != best:
            advice = Advice("Score its best checkpoint.", "mpdl evaluate . --step best")
        return Finding(TRAINING, "It overfitted", "mixed", change(best), advice)
    if losses[last] > (1 + LOSS_CHANGE) * losses[before]:
        reason = f"{change(before)} The dual stage began in between, and it can raise that loss without harm."
        return Finding(TRAINING, "Cannot tell", "unknown", reason)
    if losses[last] < (1 - LOSS_CHANGE) * losses[before]:
        return Finding(TRAINING, "It was still improving", "good", change(before), _longer(config))
    return Finding(TRAINING, "Yes, it has levelled off", "good", change(before))
