"""What to do about a folder that holds a model in a form that is no base: an adapter, or a Trainer's output."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained.folder import ADAPTER, CONFIG, choose_tokenizer, choose_weights, file_names

MERGE = (
    "import sys, peft, transformers as t; p = sys.argv[1]; "
    "m = peft.AutoPeftModelForCausalLM.from_pretrained(p); m.merge_and_unload().save_pretrained(sys.argv[2]); "
    "t.AutoTokenizer.from_pretrained(sys.argv[3] or m.active_peft_config.base_model_name_or_path)"
    ".save_pretrained(sys.argv[2])"
)


def refuse_an_adapter(name: str, names: Collection[str], option: str) -> None:
    if ADAPTER in names:
        tokenizer = name if choose_tokenizer(names) else ""
        without = " To train without it, move its adapter_* files away." if CONFIG in names else ""
        raise UserError(
            f"{name} holds a PEFT adapter, which must first be merged into its base. With PyTorch and PEFT, run\n"
            f"  {shlex.join(['python', '-c', MERGE, name, 'merged', tokenizer])}\nand give {option} merged.{without}"
        )


def refuse_a_trainers_folder(folder: Path, option: str) -> None:
    """It may have the tokenizer and the config, but its weights are one level down."""
    inside = [path for path in folder.glob("checkpoint-*") if path.is_dir() and re.fullmatch(r"\d+", path.name[11:])]
    if not inside or choose_weights(file_names(folder), folder):
        return
    newest = max(inside, key=lambda path: int(path.name[11:]))
    refuse_an_adapter(str(newest), names := file_names(newest), option)
    lacking = "" if choose_tokenizer(names) else " It has no tokenizer, so first copy the tokenizer's files into it."
    raise UserError(f"{folder} holds a Trainer's checkpoints. Give the newest as {option} {newest}.{lacking}")
