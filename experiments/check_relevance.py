"""Sets the relevance judge against people's ratings, nonsense and another style. It is trained on none of these."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

import json
from pathlib import Path
from random import Random
from statistics import mean

from scipy.stats import spearmanr

from data_pipeline.corpora import locate, obtain
from data_pipeline.files import read_text, split_lines
from mpdl_jax.api.configs import settings_of
from mpdl_jax.cli.options import DataDir
from mpdl_jax.entry_point import run_script
from mpdl_jax.evaluation.judges.relevance import relevance_judge
from mpdl_jax.evaluation.judges.restyling import shuffled
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.settings.config import Evaluation

Rated = list[tuple[str, str, float]]  # The last turn, a reply, and its mean rating.
SDGC_CONTEXTS = 300
# Model-written: a message, a sensible reply, and that reply in Shakespeare's English.
TWO_STYLES = Path(__file__).with_name("two_styles.tsv")


def check_relevance(data_dir: DataDir = None) -> None:
    """Print the relevance judge's agreement with people, and its scores of replies whose worth is known."""
    folder = Path(settings_of(None, data_dir=data_dir).get("machine.data_dir", "data")).expanduser()
    usr, fed = obtain("ratings", [folder / "ratings" / name for name in ("pc_usr_data.json", "fed_data.json")])
    judge, rows = relevance_judge(Evaluation().relevance_model, folder), []
    for name, rated in (("USR PersonaChat", read_usr(usr)), ("FED", read_fed(fed))):
        turns, replies, ratings = zip(*rated, strict=True)
        agreement = spearmanr(judge(turns, replies), ratings).statistic
        rows.append([f"Spearman with people, {name}", str(len(rated)), f"{agreement:.3f}"])

    references = {
        (context, int(style)): reply for style, context, reply in locate(["sdgc"], "test", folder).read().records
    }
    asked = list(dict.fromkeys(context for context, _ in references))[:SDGC_CONTEXTS]
    modern, styled = ([references[context, style] for context in asked] for style in (0, 1))
    everyday = list(zip(*(line.split("\t") for line in split_lines(read_text(TWO_STYLES))), strict=True))
    rng = Random(0)
    for source, (contexts, plain, archaic) in (("SDGC", (asked, modern, styled)), ("Everyday", everyday)):
        known = {
            "sensible replies": plain,
            "the same in Shakespeare's English": archaic,
            "another context's reply": [*plain[1:], plain[0]],
            "an echo": contexts,
            "shuffled words": [shuffled(reply, rng) for reply in plain],
        }
        for name, texts in known.items():
            rows.append([f"{source}, {name}", str(len(texts)), f"{judge(contexts, texts).mean():.1f}"])
    print_table(Table("The relevance judge", ["", "pairs", "result"], rows))


def read_usr(path: Path) -> Rated:
    return [
        (_last_turn(dialogue["context"]), each["response"].strip(), mean(each["Maintains Context"]))
        for dialogue in json.loads(read_text(path, long_lines=True))
        for each in dialogue["responses"]
    ]


def read_fed(path: Path) -> Rated:
    """Entries without a response rate a whole conversation. A rater who could not decide wrote text for a number."""
    return [
        (
            _last_turn(each["context"]).removeprefix("User: "),
            each["response"].removeprefix("System: "),
            mean(rating for rating in each["annotations"]["Relevant"] if isinstance(rating, int)),
        )
        for each in json.loads(read_text(path, long_lines=True))
        if "response" in each
    ]


def _last_turn(context: str) -> str:
    return context.strip().splitlines()[-1].strip()


if __name__ == "__main__":
    run_script(check_relevance, "check_relevance.py")
