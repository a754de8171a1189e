"""MTP in plain numpy and float64, straight from a checkpoint's tensors. It has no cache, and no code of the engine."""

import json

import ml_dtypes  # noqa: F401  numpy learns bfloat16 from it
import numpy as np
from safetensors.numpy import load_file

# Qwen's names, and what the other families call them.
QWEN_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


def softmax(z):
    powers = np.exp(z - z.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def rms_norm(x, gain, eps):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * gain


def rope(x, dims, settings, adjacent=False):
    """Turns the first `dims` numbers of each head of x [T, H, d]. Queries and keys come out in the same new order."""
    pairs, base, stretch = dims // 2, settings["rope_theta"], settings.get("factor", 1)
    frequencies = base ** -(np.arange(pairs) / pairs)
    if settings.get("rope_type") == "yarn":
        turns = 2 * np.pi * np.array([settings["beta_fast"], settings["beta_slow"]])
        low, high = pairs * np.log(settings["original_max_position_embeddings"] / turns) / np.log(base)
        frequencies *= np.interp(np.arange(pairs), [max(np.floor(low), 0), np.ceil(high)], [1, 1 / stretch])
    a, b = (x[..., 0:dims:2], x[..., 1:dims:2]) if adjacent else (x[..., :pairs], x[..., pairs:dims])
    turned = (a + 1j * b) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies) * (1 + 0.1 * np.log(stretch))
    return np.concatenate([turned.real, turned.imag, x[..., dims:]], axis=-1)


def attend(q, k, v, visible=True):
    """The last token's query [H, d] over keys and values [T, G, d]."""
    k, v = (each.repeat(len(q) // each.shape[1], axis=1) for each in (k, v))
    scores = np.einsum("hd,thd->ht", q, k) / np.sqrt(q.shape[-1])
    return np.einsum("ht,thd->hd", softmax(np.where(visible, scores, -np.inf)), v)


class PlainMtp:
    """What all families share. A subclass gives `attention`: [T, D] -> the last token's heads."""

    norm_offset = 0

    def __init__(self, *folders):
        """The config is the first folder's, and the tensors are those of all."""
        config = json.loads((folders[0] / "config.json").read_text("utf-8"))
        self.config, self.w = config.get("text_config", config), {}
        own = f"layers.{self.config['num_hidden_layers']}."
        for path in (path for folder in folders for path in folder.glob("*.safetensors")):
            for name, tensor in load_file(path).items():
                name = name.removeprefix("model.").removeprefix("language_model.").removesuffix(".weight")
                if name.startswith("mtp."):
                    name = QWEN_NAMES.get(name[4:], name.removeprefix("mtp.layers.0."))
                self.w[name.removeprefix(own)] = tensor.astype(np.float64)

    def drafts(self, residuals, following, count):
        """Logits [count, V], given the last layer's residuals [T, D] and the token that follows each."""
        hidden, following, rows = self.norm(residuals.astype(np.float64), "norm"), list(following), []
        for _ in range(count):
            halves = self.norm(self.w["embed_tokens"][following], "enorm"), self.norm(hidden, "hnorm")
            x = self.linear(np.hstack(halves), "eh_proj")  # [T, D]
            last = x[-1] + self.linear(self.attention(self.norm(x, "input_layernorm")).ravel(), "self_attn.o_proj")
            last = self.norm(last + self.experts(self.norm(last, "post_attention_layernorm")), "shared_head.norm")
            rows.append(self.linear(last, "lm_head"))
            hidden, following = np.vstack([hidden, last]), [*following, rows[-1].argmax()]
        return np.array(rows)

    def linear(self, x, name):
        return x @ self.w[name].T + self.w.get(f"{name}.bias", 0)

    def norm(self, x, name, eps=None):
        return rms_norm(x, self.w[name] + self.norm_offset, eps or self.config["rms_norm_eps"])

    def heads(self, x, name, size):
        return self.linear(x, f"self_attn.{name}").reshape(len(x), -1, size)

    def mlp(self, x, name):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(gate * sigmoid(gate) * up, f"{name}.down_proj")

    def expert(self, x, number):
        if "mlp.experts.gate_up_proj" not in self.w:
            return self.mlp(x, f"mlp.experts.{number}")
        gate, up = np.split(self.w["mlp.experts.gate_up_proj"][number] @ x, 2)
        return self.w["mlp.experts.down_proj"][number] @ (gate * sigmoid(gate) * up)

    def routed(self, x, scores, bias=0):
        chosen = np.argsort(-(scores + bias))[: self.config["num_experts_per_tok"]]
        return sum(scores[number] * self.expert(x, number) for number in chosen) / scores[chosen].sum()

    def experts(self, x):
        scale = self.config.get("moe_routed_scaling_factor") or self.config["routed_scaling_factor"]
        routed = self.routed(x, sigmoid(self.linear(x, "mlp.gate")), self.w["mlp.gate.e_score_correction_bias"])
        return scale * routed + self.mlp(x, "mlp.shared_experts")


class Laguna(PlainMtp):
    """Attention with a softplus gate for each head."""

    def attention(self, x):
        size, settings = self.config["head_dim"], self.config["rope_parameters"]["full_attention"]
        q, k, v = (self.heads(x, f"{part}_proj", size) for part in "qkv")
        dims = int(size * settings["partial_rotary_factor"])
        q, k = (
            rope(self.norm(q, "self_attn.q_norm"), dims, settings),
            rope(self.norm(k, "self_attn.k_norm"), dims, settings),
        )
        return attend(q[-1], k, v) * np.logaddexp(0, self.linear(x[-1], "self_attn.g_proj"))[:, None]


class Qwen(PlainMtp):
    """Attention with a sigmoid gate beside each query, a softmax router, and a gated shared expert."""

    norm_offset = 1

    def attention(self, x):
        size, settings = self.config["head_dim"], self.config["rope_parameters"]
        q, gate = np.split(self.heads(x, "q_proj", 2 * size), 2, axis=-1)
        k, v, dims = (
            self.heads(x, "k_proj", size),
            self.heads(x, "v_proj", size),
            int(size * settings["partial_rotary_factor"]),
        )
        q, k = (
            rope(self.norm(q, "self_attn.q_norm"), dims, settings),
            rope(self.norm(k, "self_attn.k_norm"), dims, settings),
        )
        return attend(q[-1], k, v) * sigmoid(gate[-1])

    def experts(self, x):
        shared = sigmoid(self.linear(x, "mlp.shared_expert_gate")) * self.mlp(x, "mlp.shared_expert")
        return self.routed(x, softmax(self.linear(x, "mlp.gate"))) + shared


class Glm(PlainMtp):
    """Latent attention with every key and value built, under the mask of its indexer."""

    def attention(self, x):
        plain, turned, rank = (self.config[name] for name in ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank"))
        q_latent = self.norm(self.linear(x, "self_attn.q_a_proj"), "self_attn.q_a_layernorm", 1e-6)
        q, q_rope = np.split(self.heads(q_latent, "q_b_proj", plain + turned), [plain], axis=-1)
        latent, k_rope = np.split(self.linear(x, "self_attn.kv_a_proj_with_mqa"), [rank], axis=-1)
        latent = self.norm(latent, "self_attn.kv_a_layernorm", 1e-6)
        k, v = np.split(self.heads(latent, "kv_b_proj", plain + self.config["v_head_dim"]), [plain], axis=-1)
        k = np.concatenate([k, self.turned(k_rope[:, None]).repeat(k.shape[1], axis=1)], axis=-1)
        return attend(np.hstack([q[-1], self.turned(q_rope)[-1]]), k, v, self.chosen(x, q_latent))

    def chosen(self, x, q_latent):
        q = self.turned(self.heads(q_latent, "indexer.wq_b", self.config["index_head_dim"]))[-1]
        k = self.linear(x, "self_attn.indexer.wk")
        k = self.norm(k - k.mean(axis=-1, keepdims=True), "self_attn.indexer.k_norm", 1e-6)
        k = self.turned((k + self.w["self_attn.indexer.k_norm.bias"])[:, None])[:, 0]
        scores = self.linear(x[-1], "self_attn.indexer.weights_proj") @ np.maximum(q @ k.T, 0)
        return np.isin(np.arange(len(x)), np.argsort(-scores)[: self.config["index_topk"]])

    def turned(self, x):
        return rope(x, self.config["qk_rope_head_dim"], self.config, adjacent=True)
