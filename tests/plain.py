"""The method's equations in numpy, one example at a time, in float64. It shares no code with the product."""

import numpy as np
from scipy.special import expit, log_softmax, softmax

from mpdl_jax.runtime.flat import named_arrays

REPLY_S0, REPLY_S1, REWRITE_S0, REWRITE_S1 = (0, 2), (0, 3), (1, 2), (1, 3)


class PlainTower:
    def __init__(self, tower, end_id):
        self.w = {name: np.asarray(array, np.float64) for name, array in named_arrays(tower).items()}
        self.layers, self.heads, self.routed, self.end_id = (
            tower.backbone.sizes.layers,
            tower.backbone.sizes.heads,
            tower.form == "routed",
            end_id,
        )

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def norm(self, name, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * self.w[
            f"{name}.weight"
        ] + self.w[f"{name}.bias"]

    def attention(self, block, x, memory, causal):
        def split(states):
            return np.split(self.linear(f"{block}.attention_in", self.norm(f"{block}.attention_norm", states)), 3, -1)

        (q, _, _), (_, k, v) = split(x), split(memory)
        heads = []
        for q_head, k_head, v_head in zip(*(np.split(part, self.heads, -1) for part in (q, k, v)), strict=True):
            scores = q_head @ k_head.T / np.sqrt(q_head.shape[-1])
            heads.append(softmax(np.where(np.tri(len(x)), scores, -np.inf) if causal else scores, -1) @ v_head)
        return self.linear(f"{block}.attention_out", np.concatenate(heads, -1))

    def stack(self, tokens, tag, memory=None):
        x = self.w["embedding"][tokens] + self.w["position_embedding"][: len(tokens)]
        for block in (f"blocks.{number}" for number in range(self.layers)):
            attended = self.attention(block, x, x, True)
            if memory is not None:
                attended = (attended + self.attention(block, x, memory, False)) / 2
            x = x + attended + tag
            h = self.linear(f"{block}.mlp_in", self.norm(f"{block}.mlp_norm", x))
            x = x + self.linear(f"{block}.mlp_out", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
        return self.norm("final_norm", x)

    def log_probs(self, source, target, tag):
        """For each target position, and for the one after."""
        vector, rest = self.w["tags"][list(tag)].sum(0), [self.end_id, *target]
        states = (
            self.stack(rest, vector, self.stack(list(source), 0))
            if self.routed
            else self.stack([*source, *rest], vector)[len(source) :]
        )
        return log_softmax(states @ self.w.get("own_head", self.w["embedding"]).T, -1)

    def nll(self, source, target, tag, smoothing=0.0):
        log_probs = self.log_probs(source, target, tag)
        return -(
            (1 - smoothing) * log_probs[range(len(target) + 1), [*target, self.end_id]] + smoothing * log_probs.mean(1)
        ).sum()

    def greedy(self, source, tag, most):
        made = []
        while len(made) < most and (token := int(self.log_probs(source, made, tag)[-1].argmax())) != self.end_id:
            made.append(token)
        return made


def discriminator_weight(discriminator, embeddings, text):
    w = {name: np.asarray(array, np.float64) for name, array in named_arrays(discriminator).items()}
    x = embeddings[text].mean(0)
    x = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
    for layer in ("first", "second"):
        x = np.maximum(w[f"{layer}.weight"] @ x + w[f"{layer}.bias"], 0)
    return float(expit(w["last.weight"] @ x + w["last.bias"])[0])
