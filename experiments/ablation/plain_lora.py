"""The baseline `--lora`: adapters fine-tuned on the run's data as it is, with no pseudo pairs."""

from mpdl_jax import Config
from mpdl_jax.method import S_TO_Y, X_TO_S, X_TO_Y, Y_TO_S, Algorithm, Batch, Pairs, Term, paper_algorithm
from mpdl_jax.method.pieces import Made


def algorithm(config: Config) -> Algorithm:
    def dialogue(batch: Batch, made: Made) -> list[Pairs]:
        everyday = [] if config.model.keep_base else [Pairs(X_TO_Y, batch.x, batch.y)]
        return [*everyday, Pairs(X_TO_S, batch.x_styled, batch.s_styled, batch.styled_weights)]

    def style(batch: Batch, made: Made) -> list[Pairs]:
        """A line that answers nothing is a reply to an empty message."""
        lines = Pairs(X_TO_S, [line[:0] for line in batch.s_sty], batch.s_sty)
        pairs = [Pairs(Y_TO_S, batch.y_tra, batch.s_tra), Pairs(S_TO_Y, batch.s_tra, batch.y_tra)]
        return [lines, *(pairs if config.method.transfer == "paired" else ())]

    return Algorithm({"dia": Term(dialogue), "tra": Term(style)}, {}, paper_algorithm(config).discriminators)
