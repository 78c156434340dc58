"""A run's settings in words, as a paper's methods section lists them."""

from mpdl_jax.evaluation.summary import Table
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Config, Decoding
from mpdl_jax.settings.schedule import describe_schedule
from mpdl_jax.training.optimizer import BETA_1, BETA_2, EPSILON

DUAL = {"multi_pass": "both two-pass chains", "inverse": "pseudo contexts straight from the styled text, as in SRJT"}
TRANSFER = {"paired": "on pairs", "unpaired": "without pairs, by denoising and back-translation", "none": "not learned"}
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
    rates = f"{training.learning_rate:g} at its peak, {training.tag_rate_factor:g} times that for the tags"
    rows = {
        "Base model": f"{model.base}{f' at revision {revision}' if revision else ''}, "
        f"with {sizes.layers} layers of width {sizes.width}, in the {model.form} form",
        "Started from": model.init_from and f"{model.init_from}, step {run.manifest.init_step}",
        "System prompt": model.system_prompt,
        "Trained weights": f"adapters of rank {model.adapter_rank}" if model.adapter_rank else "all, in both towers",
        "Algorithm": run.manifest.algorithm and "; ".join(f"{k}: {v}" for k, v in run.manifest.algorithm.items()),
        "Schedule": " ".join([describe_schedule(config), *map(str, run.manifest.changes)]),
        "Batch": f"{training.batch_size} of each kind of example, each side at most {data.max_tokens} tokens"
        + f", contexts with up to {data.history} earlier turns" * bool(data.history),
        "Optimizer": f"AdamW with β₁ = {BETA_1}, β₂ = {BETA_2} and ε = {EPSILON:g}, weight decay "
        f"{training.weight_decay:g}, gradients clipped to norm {training.clip_norm:g}",
        "Learning rate": rates + f" and {training.adapter_rate_factor:g} times for adapters" * bool(model.adapter_rank),
        "Regularisation": f"dropout {model.dropout:g}, attention dropout {model.attention_dropout:g}, "
        f"label smoothing {training.label_smoothing:g}",
        "Style transfer": TRANSFER[method.transfer]
        + f", with weight {method.transfer_weight:g}" * (method.transfer != "none")
        + f", on at most {data.clearest_pairs} pairs, the clearest" * bool(data.clearest_pairs and data.transfer)
        + f", and denoising with weight {method.denoising_weight:g}" * bool(method.denoising_weight),
        "Made pairs": "the dialogue's replies with the style text's set phrases put in, as the pairs of "
        "paired style transfer and, where no speaker's real ones are given, as styled replies" * data.makes_pairs,
        "Everyday replies": "the base's own, with the adapters switched off" * model.keep_base,
        **_dual_stage(config),
        "Decoding of replies": _decoding(generation.reply)
        + f", the best of {generation.rerank} by the reranker" * (generation.rerank > 1)
        + ", without D_ỹ" * (generation.rerank > 1 and not method.use_dy)
        + ", without its backward tower" * (generation.rerank > 1 and not generation.rerank_backward)
        + f", at style strength {generation.strength:g}" * (generation.strength != 1),
        "Decoding of rewrites": _decoding(generation.rewrite),
        "Longest text": f"{config.evaluation.max_tokens or generation.max_tokens} tokens",
        "Libraries": ", ".join(f"{name} {version}" for name, version in run.manifest.versions.items()),
    }
    return Table("For a methods section", ["setting", "value"], [[k, str(v)] for k, v in rows.items() if v])


def _dual_stage(config: Config) -> dict[str, str]:
    method = config.method
    if method.dual == "none":
        return {"Dual stage": "none, so a styled reply is an everyday reply that is then rewritten"}
    used = [name for name, on in (("D_x", method.use_dx), ("D_ỹ", method.use_dy)) if on]
    pretraining = method.discriminator_pretrain_steps
    return {
        "Dual stage": f"{DUAL[method.dual]}, with weight {method.dual_weight:g}"
        + f", which is reached over {method.dual_ramp_steps:,} steps" * bool(method.dual_ramp_steps)
        + "; the forward chain starts at the corpus's replies" * (method.real_replies and method.dual == "multi_pass")
        + f"; pseudo contexts count {method.pseudo_context_weight:g} times" * (method.pseudo_context_weight != 1),
        "Discriminators": f"{' and '.join(used)}, {DISCRIMINATORS[method.discriminator]}, trained at rate "
        f"{config.training.discriminator_rate:g} "
        + (f"for {pretraining:,} steps and then frozen" if pretraining else "with the towers")
        + "; D_ỹ learns from the transfer pairs, not from pseudo replies" * method.dy_on_pairs
        if used
        else "none, so all pseudo pairs weigh the same",
        "Decoding of pseudo text": f"{_decoding(method.reply_pass)} for replies; "
        f"{_decoding(method.rewrite_pass)} for rewrites",
    }


def _decoding(decoding: Decoding) -> str:
    if decoding.beams > 1:
        kind = f"beam search with {decoding.beams} beams and length penalty {decoding.length_penalty:g}"
    elif decoding.top_k == 1:
        kind = "greedy"
    else:
        kind = f"top-{decoding.top_k} sampling" if decoding.top_k else "sampling"
        kind += f" at temperature {decoding.temperature:g}" + f" with top-p {decoding.top_p:g}" * (decoding.top_p < 1)
    return (
        kind
        + f", at least {decoding.min_tokens} tokens" * (decoding.min_tokens > 1)
        + f", ending with the sentence that reaches {decoding.soft_max_tokens} tokens" * bool(decoding.soft_max_tokens)
        + f", no repeated {decoding.no_repeat_ngram}-gram" * bool(decoding.no_repeat_ngram)
    )
