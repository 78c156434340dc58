"""A run's settings in words, as a paper's methods section lists them."""

from mpdl_jax.evaluation.summary import Table
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Decoding, is_address, samples
from mpdl_jax.settings.schedule import describe_schedule
from mpdl_jax.training.optimizer import BETA_1, BETA_2, EPSILON

DUAL = {"multi_pass": "both two-pass chains", "inverse": "pseudo contexts straight from the styled text, as in SRJT"}
TRANSFER = {"paired": "on pairs", "unpaired": "without pairs, by denoising and back-translation", "none": "not learned"}
MADE_PAIRS = (
    "the dialogue's replies with the style text's set phrases put in, as the pairs of paired style transfer and, "
    "where no speaker's real ones are given, as styled replies"
)
DISCRIMINATORS = {
    "ffn": "feed-forward",
    "transformer2": "two-layer Transformers",
    "transformer8": "eight-layer Transformers",
}


def methods_table(run: RunFolder) -> Table:
    config, sizes = run.config, run.architecture
    model, method, training, generation = config.model, config.method, config.training, config.generation
    data = config.data
    revision = (run.manifest.base or (None, None))[1]
    is_reranked, transfers = generation.rerank > 1, method.transfer != "none"
    rows = {
        "Base model": f"{model.base}{f' at revision {revision}' if revision else ''}, "
        f"with {sizes.layers} layers of width {sizes.width}, in the {model.form} form",
        "Started from": model.init_from and f"{model.init_from}, step {run.manifest.init_step}",
        "System prompt": model.system_prompt,
        "Trained weights": f"LoRA adapters of rank {model.adapter_rank}"
        if model.adapter_rank
        else "all, in both towers",
        "Algorithm": run.manifest.algorithm and "; ".join(f"{k}: {v}" for k, v in run.manifest.algorithm.items()),
        "Schedule": " ".join([describe_schedule(config), *map(str, run.manifest.changes)]),
        "Batch": _clauses(
            f"{training.batch_size} of each kind of example, each side at most {data.max_tokens} tokens",
            training.styled_batch_factor > 1 and f"{training.styled_batch_factor} times as many styled replies",
            data.history and f"contexts with up to {data.history} earlier turns",
        ),
        "Optimizer": f"AdamW with β₁ = {BETA_1}, β₂ = {BETA_2} and ε = {EPSILON:g}, weight decay "
        f"{training.weight_decay:g}, gradients clipped to norm {training.clip_norm:g}",
        "Learning rate": _clauses(
            f"{training.learning_rate:g} at its peak, {training.tag_rate_factor:g} times that for the tags",
            model.adapter_rank and f"{training.adapter_rate_factor:g} times for adapters",
        ),
        "Regularisation": f"dropout {model.dropout:g}, attention dropout {model.attention_dropout:g}, "
        f"label smoothing {training.label_smoothing:g}",
        "Style transfer": _clauses(
            TRANSFER[method.transfer],
            transfers and f"with weight {method.transfer_weight:g}",
            data.transfer and data.clearest_pairs and f"on at most {data.clearest_pairs} pairs, the clearest",
            method.denoising_weight and f"and denoising with weight {method.denoising_weight:g}",
        ),
        "Teacher": config.has_teacher and _teacher(config),
        "Made pairs": data.makes_pairs and MADE_PAIRS,
        "Everyday replies": model.keep_base and "the base's own, with the adapters switched off",
        **_dual_stage(config),
        "Decoding of replies": _clauses(
            _decoding(generation.reply),
            is_reranked and f"the best of {generation.rerank} by the reranker",
            is_reranked and not method.use_dy and "without D_ỹ",
            is_reranked and not generation.rerank_backward and "without its backward tower",
            generation.strength != 1 and f"at style strength {generation.strength:g}",
        ),
        "Decoding of rewrites": _decoding(generation.rewrite),
        "Longest text": f"{config.evaluation.max_tokens or generation.max_tokens} tokens",
        "Libraries": ", ".join(f"{name} {version}" for name, version in run.manifest.versions.items()),
    }
    return Table("For a methods section", ["setting", "value"], [[k, str(v)] for k, v in rows.items() if v])


def _teacher(config: Config) -> str:
    teacher = config.teacher
    return _clauses(
        f"{teacher.name}, prompted with lines of the style",
        f"wrote {teacher.candidates} candidate replies to each of {teacher.messages:,} messages",
        not is_address(config.teacher_name) and "under a logit bias towards the style's words",
        teacher.choose and "among which D_ỹ and a check of sense chose",
        not config.data.transfer and f"and put up to {teacher.lines:,} real lines into plain words",
    )


def _dual_stage(config: Config) -> dict[str, str]:
    method = config.method
    if method.dual == "none":
        return {"Dual stage": "none, so a styled reply is an everyday reply that is then rewritten"}
    used = " and ".join(name for name, on in (("D_x", method.use_dx), ("D_ỹ", method.use_dy)) if on)
    pretraining = method.discriminator_pretrain_steps
    discriminators = _clauses(
        f"{used}, {DISCRIMINATORS[method.discriminator]}, trained at rate {config.training.discriminator_rate:g}",
        f"for {pretraining:,} steps and then frozen" if pretraining else "with the towers",
        method.dy_on_pairs and "and D_ỹ on the transfer pairs, not on pseudo replies",
    )
    return {
        "Dual stage": _clauses(
            f"{DUAL[method.dual]}, with weight {method.dual_weight:g}",
            method.dual_ramp_steps and f"which is reached over {method.dual_ramp_steps:,} steps",
            method.real_replies
            and method.dual == "multi_pass"
            and "the forward chain starting at the corpus's replies",
            method.pseudo_context_weight != 1 and f"pseudo contexts counting {method.pseudo_context_weight:g} times",
        ),
        "Discriminators": discriminators if used else "none, so all pseudo pairs weigh the same",
        "Decoding of pseudo text": f"{_decoding(method.reply_pass)} for replies; "
        f"{_decoding(method.rewrite_pass)} for rewrites",
    }


def _decoding(decoding: Decoding) -> str:
    kind = f"{f'top-{decoding.top_k} ' if decoding.top_k else ''}sampling at temperature {decoding.temperature:g}"
    if decoding.beams > 1:
        kind = f"beam search with {decoding.beams} beams and length penalty {decoding.length_penalty:g}"
    return _clauses(
        kind if decoding.beams > 1 or samples(decoding) else "greedy",
        samples(decoding) and decoding.top_p < 1 and f"with top-p {decoding.top_p:g}",
        decoding.min_tokens > 1 and f"at least {decoding.min_tokens} tokens",
        decoding.soft_max_tokens and f"ending with the sentence that reaches {decoding.soft_max_tokens} tokens",
        decoding.no_repeat_ngram and f"no repeated {decoding.no_repeat_ngram}-gram",
    )


def _clauses(*parts: object) -> str:
    """Joins those that are text. The others are conditions that do not hold."""
    return ", ".join(part for part in parts if isinstance(part, str))
