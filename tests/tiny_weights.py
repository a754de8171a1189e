"""Random weights for a config, under the published tensor names. A tensor's values follow from its name alone."""

import zlib

import numpy as np

from .tiny_configs import VOCAB


def random_tensors(config):
    weights = _Weights(config.get("text_config", config))
    weights.model("model.language_model" if "text_config" in config else "model")
    if "vision_config" in config:
        weights.add("model.visual.patch_embed.proj.weight", 16, 3, 2, 4, 4)
        weights.linear("model.visual.blocks.0.attn.qkv", 48, 16, bias=True)
    return weights.tensors


class _Weights:
    """A checkpoint's tensors, which each method adds to."""

    def __init__(self, config):
        self.config, self.tensors, self.hidden = config, {}, config["hidden_size"]
        self.family, self.count = config["model_type"], config["num_hidden_layers"]
        self.hybrid = self.family.startswith("qwen3_5")

    def add(self, name, *shape, mean=0.0, spread=None):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        self.tensors[name] = (mean + noise * (spread or shape[-1] ** -0.5)).astype(np.float32)
        return self.tensors[name]

    def linear(self, name, rows, columns, bias=False):
        if bias:
            self.add(f"{name}.bias", rows, spread=0.3)
        return self.add(f"{name}.weight", rows, columns)

    def norm(self, name, size=None):
        mean = 0 if self.hybrid or self.family == "gemma2" else 1
        self.add(f"{name}.weight", size or self.hidden, mean=mean, spread=0.2)

    def model(self, root):
        config, hidden = self.config, self.hidden
        multiplier = config.get("embedding_multiplier", 1)
        if self.family.startswith(("gemma", "qwen")) and config.get("tie_word_embeddings"):
            multiplier = hidden**0.5  # or a token's own logit would dwarf the others
        self.add(f"{root}.embed_tokens.weight", VOCAB, hidden, spread=1 / multiplier)
        self.norm(f"{root}.norm")
        if not config.get("tie_word_embeddings"):
            self.linear("lm_head", VOCAB, hidden)
        for index in range(self.count):
            self.layer(f"{root}.layers.{index}", index)

        for number in range(config.get("mtp_num_hidden_layers", 0)):
            self.layer(f"mtp.layers.{number}", self.count)
            self.linear("mtp.fc", hidden, 2 * hidden)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                self.norm(f"mtp.{name}")
        for number in range(config.get("num_nextn_predict_layers", 0)):
            self.layer(layer := f"{root}.layers.{self.count + number}", self.count)
            self.linear(f"{layer}.eh_proj", hidden, 2 * hidden)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                self.norm(f"{layer}.{name}")

    def layer(self, name, index):
        """An MTP layer has the index after the last."""
        norms = ["input", "post_attention"] + ["pre_feedforward", "post_feedforward"] * (self.family == "gemma2")
        for norm in norms:
            self.norm(f"{name}.{norm}_layernorm")
        if self.family == "glm_moe_dsa":
            self.latent_attention(f"{name}.self_attn", index)
        elif self.hybrid and index < self.count and not self.attends(index):
            self.delta_net(f"{name}.linear_attn")
        else:
            self.attention(f"{name}.self_attn", index)
        self.feed_forward(name, index)

    def attends(self, index):
        if "layer_types" in self.config:
            return self.config["layer_types"][index] == "full_attention"
        return (index + 1) % self.config["full_attention_interval"] == 0

    def attention(self, name, index):
        config, hidden, laguna = self.config, self.hidden, self.family == "laguna"
        heads = config["num_attention_heads_per_layer"][index % self.count] if laguna else config["num_attention_heads"]
        head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
        kv_heads, bias = config["num_key_value_heads"], config.get("attention_bias")
        for part, count in (("q", 2 * heads if self.hybrid else heads), ("k", kv_heads), ("v", kv_heads)):
            self.linear(f"{name}.{part}_proj", count * head_dim, hidden, bias or self.family == "qwen2")
        out = self.linear(f"{name}.o_proj", hidden, heads * head_dim, bias)
        if self.family.startswith(("laguna", "olmoe", "qwen3")):
            for norm, count in (("q_norm", heads), ("k_norm", kv_heads)):
                self.norm(f"{name}.{norm}", head_dim * (count if self.family == "olmoe" else 1))
        if laguna:
            per_head = config["gating"] != "per-element"
            gate = self.linear(f"{name}.g_proj", heads if per_head else heads * head_dim, hidden)
            gate[0] *= 64  # one gate's logit passes 88, where a naive softplus overflows
            out[:, : head_dim if per_head else 1] /= 64

    def delta_net(self, name):
        config, hidden = self.config, self.hidden
        heads, head_dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head_dim
        for part, rows in (("qkv", channels), ("z", heads * head_dim), ("a", heads), ("b", heads)):
            self.linear(f"{name}.in_proj_{part}", rows, hidden)
        self.add(f"{name}.conv1d.weight", channels, 1, config["linear_conv_kernel_dim"])
        # The first head remembers for hundreds of tokens, and the last for about one.
        self.add(f"{name}.A_log", heads, mean=np.linspace(-6, 1, heads), spread=0.3)
        self.add(f"{name}.dt_bias", heads, spread=0.5)
        self.add(f"{name}.norm.weight", head_dim, mean=1, spread=0.2)
        self.linear(f"{name}.out_proj", hidden, heads * head_dim)

    def latent_attention(self, name, index):
        config, hidden = self.config, self.hidden
        heads, q_rank, kv_rank = config["num_attention_heads"], config["q_lora_rank"], config["kv_lora_rank"]
        plain, turned, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        self.linear(f"{name}.q_a_proj", q_rank, hidden)[:] /= 100  # so small that the epsilon of its norm matters
        self.norm(f"{name}.q_a_layernorm", q_rank)
        self.linear(f"{name}.q_b_proj", heads * (plain + turned), q_rank)
        self.linear(f"{name}.kv_a_proj_with_mqa", kv_rank + turned, hidden)[:kv_rank] /= 100
        self.norm(f"{name}.kv_a_layernorm", kv_rank)
        self.linear(f"{name}.kv_b_proj", heads * (plain + value), kv_rank)
        self.linear(f"{name}.o_proj", hidden, heads * value)
        if index == self.count or config["indexer_types"][index] == "full":
            heads, head_dim = config["index_n_heads"], config["index_head_dim"]
            self.linear(f"{name}.indexer.wq_b", heads * head_dim, q_rank)
            self.linear(f"{name}.indexer.wk", head_dim, hidden)
            self.norm(f"{name}.indexer.k_norm", head_dim)
            self.add(f"{name}.indexer.k_norm.bias", head_dim, spread=0.3)
            self.linear(f"{name}.indexer.weights_proj", heads, hidden)

    def feed_forward(self, layer, index):
        config, hidden, mlp = self.config, self.hidden, f"{layer}.mlp"
        count = config.get("num_experts") or config.get("n_routed_experts") or config.get("num_local_experts")
        width = config.get("moe_intermediate_size", config["intermediate_size"])
        if self.family == "laguna":
            dense = config["mlp_layer_types"][min(index, self.count - 1)] == "dense"
        else:
            dense = not count or index in config.get("mlp_only_layers", range(config.get("first_k_dense_replace", 0)))

        if dense:
            self.mlp(mlp, config["intermediate_size"])
        elif self.family == "granitemoe":
            self.add(f"{layer}.block_sparse_moe.router.layer.weight", count, hidden)
            self.add(f"{layer}.block_sparse_moe.input_linear.weight", count, 2 * width, hidden)
            self.add(f"{layer}.block_sparse_moe.output_linear.weight", count, hidden, width)
        elif self.family == "laguna":
            # As in the real S, the last layer's inputs to down_proj pass 65,504 and its residual reaches 1e6.
            gain = 40_000 if index == self.count - 1 else 1
            self.linear(f"{mlp}.gate", count, hidden)
            self.add(f"{mlp}.experts.e_score_correction_bias", count, spread=0.1)
            for expert in range(count):
                self.mlp(f"{mlp}.experts.{expert}", width, gain)
            self.mlp(f"{mlp}.shared_expert", config["shared_expert_intermediate_size"], gain)
        else:
            self.linear(f"{mlp}.gate", count, hidden)
            if self.hybrid and index < self.count:  # Qwen3.5 stacks its experts, but for those of its MTP layer
                self.add(f"{mlp}.experts.gate_up_proj", count, 2 * width, hidden)
                self.add(f"{mlp}.experts.down_proj", count, hidden, width)
            else:
                for expert in range(count):
                    self.mlp(f"{mlp}.experts.{expert}", width)
            if self.hybrid:
                self.mlp(f"{mlp}.shared_expert", config["shared_expert_intermediate_size"])
                self.linear(f"{mlp}.shared_expert_gate", 1, hidden)
            elif self.family == "glm_moe_dsa":
                self.mlp(f"{mlp}.shared_experts", width)
                self.add(f"{mlp}.gate.e_score_correction_bias", count, spread=0.1)

    def mlp(self, name, width, gain=1):
        hidden, bias = self.hidden, self.config.get("mlp_bias")
        self.linear(f"{name}.gate_proj", width, hidden, bias)
        self.linear(f"{name}.up_proj", width, hidden, bias)[:] *= gain
        self.linear(f"{name}.down_proj", hidden, width, bias)[:] *= 6 if gain > 1 else 1
