"""What the labelled table says of each system."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest, wilcoxon

from data_pipeline.errors import UserError
from data_pipeline.text import copied_share, runs_of, words_of
from experiments.voice_study.table import OURS, TEACHER, Reply, TableFile, read_table
from mpdl_jax.evaluation.summary import Table, print_table
from mpdl_jax.teacher.asides import asides_of
from mpdl_jax.teacher.faults import ECHO_SHARE

COLUMNS = ["sense", "voice", "both", "commonest phrase", "echoes", "copies", "words", "nearness", "remembers"]


def count(table: TableFile) -> None:
    """Print each system's counts, and test it against the run called `ours`."""
    systems = defaultdict[tuple[str, str], list[Reply]](list)
    for row in read_table(table):
        if row.needs_labels:
            raise UserError(f"Some replies in {table} have no labels. Run `sheet`, fill that in, and run `label`.")
        systems[row.text, row.system].append(row)
    print_table(Table("Counts", ["text", "system", *COLUMNS], [[*key, *_counts(own)] for key, own in systems.items()]))
    single = {key: {row.message: row for row in own if not row.remembers} for key, own in systems.items()}
    pairs = defaultdict[str, list[tuple[Reply, Reply]]](list)
    for (text, system), own in single.items():
        ours = single.get((text, OURS), {}) if system != OURS else {}
        pairs[system] += ((ours[message], row) for message, row in own.items() if message in ours)
    rows = [[system, *_tests(pairs[system])] for system in sorted(pairs, key=TEACHER.__ne__) if pairs[system]]
    header = ["against", "messages", "only ours has both", "only it has both", "p", "our lead in nearness", "p"]
    print_table(Table("Pooled over the texts, message by message", header, rows))


def commonest_phrase(replies: Sequence[str]) -> tuple[str, int]:
    """An opening of two words, an aside or any three words in a row, and the replies that have it."""

    def phrases(reply: str) -> set[str]:
        runs = (" ".join(run) for run in runs_of([reply], 3))
        return {" ".join(words_of(reply)[:2]) + " …", *runs, *(f", {aside}" for aside in asides_of(reply))}

    return min(Counter(phrase for reply in replies for phrase in phrases(reply)).items(), key=lambda n: (-n[1], n[0]))


def _counts(own: Sequence[Reply]) -> list[str]:
    rows, chats = ([row for row in own if bool(row.remembers) == is_chat] for is_chat in (False, True))
    phrase, uses = commonest_phrase([row.reply for row in rows])
    return [
        *(str(sum(getattr(row, label) == "1" for row in rows)) for label in ("sense", "voice")),
        str(sum(map(_has_both, rows))),
        f"{uses} ({phrase})",
        str(sum(copied_share(row.reply, row.message) >= ECHO_SHARE for row in rows)),
        str(sum(row.copies == "1" for row in rows)),
        f"{np.mean([len(words_of(row.reply)) for row in rows]):.1f}",
        f"{np.mean([float(row.nearness) for row in rows]):.3f}",
        f"{sum(row.remembers == '1' for row in chats)} of {len(chats)}" if chats else "",
    ]


def _tests(pairs: Sequence[tuple[Reply, Reply]]) -> list[str]:
    """McNemar's exact test for the labels, and Wilcoxon's for the nearness."""
    outcomes = Counter(_has_both(ours) - _has_both(other) for ours, other in pairs)
    wins, losses = outcomes[1], outcomes[-1]
    leads = np.array([float(ours.nearness) - float(other.nearness) for ours, other in pairs])
    return [
        *map(str, (len(pairs), wins, losses)),
        f"{binomtest(wins, wins + losses).pvalue if wins + losses else 1:.2g}",
        f"{leads.mean():+.3f}",
        f"{wilcoxon(leads).pvalue if leads.any() else 1:.2g}",
    ]


def _has_both(row: Reply) -> bool:
    return row.sense == row.voice == "1"
