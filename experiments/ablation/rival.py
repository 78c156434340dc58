"""The baseline `--rival`: any chat model under the teacher's prompt, in this process or at an address."""

import hashlib
import json
from pathlib import Path

from data_pipeline.batches import randomness
from data_pipeline.prepared import PreparedData
from mpdl_jax.evaluation.comparison.systems import Replies, read_replies
from mpdl_jax.evaluation.evaluate import cases
from mpdl_jax.evaluation.predictions import write_predictions
from mpdl_jax.inference.prompting.opening import asking
from mpdl_jax.settings.config import Config
from mpdl_jax.teacher.faults import spoken
from mpdl_jax.teacher.lesson import BEST_LINES, MOST_LINES, SAID_LINES, SHOWN_LINES
from mpdl_jax.teacher.lines import marked_lines
from mpdl_jax.teacher.prompts import Voice
from mpdl_jax.terminal import err, printable, warn


def rival_replies(
    name: str, model: str | None, config: Config, data: PreparedData, seeds: int, root: Path
) -> list[Replies]:
    """In the target style, for each seed. A seed also draws the lines that the prompt shows."""
    lines, found = marked_lines(data.train.style_text.texts(MOST_LINES)), []
    with asking("rival", name, model, "the test contexts, the persona and some lines of the style text") as journal:
        for seed in range(config.seed, config.seed + seeds):
            shown = [lines[row] for row in randomness(seed, "rival").permutation(min(BEST_LINES, len(lines)))]
            voice = Voice(shown[:SHOWN_LINES], config.teacher.persona, shown[SHOWN_LINES:][:SAID_LINES], ())
            rows = cases(data, config)
            asked = [row for row in rows for _ in row.references[1] or [""]]
            err.print(printable(f"The rival answers {len(asked):,} contexts."))
            answers = journal.ask([voice.request([row.context], seed * len(asked) + n) for n, row in enumerate(asked)])
            for row, answer in zip(asked, answers, strict=True):
                row.predictions[1].append(spoken(answer))
            if unfinished := sum(answer.ending != "stop" for answer in answers):
                warn(f"{unfinished:,} of the rival's replies are cut off or refused. They are scored as they are.")
            path = root / "rivals" / f"seed{seed}-{hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:8]}.jsonl"
            path.parent.mkdir(parents=True, exist_ok=True)
            write_predictions(path, rows)
            found.append(read_replies(path))
    return found
