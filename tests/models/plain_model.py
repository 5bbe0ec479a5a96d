"""Every family's forward pass in float64 NumPy, from Hugging Face's names and with none of the package's code."""

import numpy as np

CACHE_TYPE = np.float16


def plain_forward(config, weights, tokens, hook=lambda x, layer, loop: x, embeddings=None):
    """Logits [T, V], and the stream after each pass [passes, T, D]."""
    weights = {name: value.astype(np.float64) for name, value in weights.items()}
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    dim = config.get("head_dim", config["hidden_size"] // heads)
    position = np.arange(len(tokens))
    turn = np.exp(1j * position[:, None, None] * config["rope_theta"] ** (-np.arange(0, dim, 2) / dim))
    distance = position[:, None] - position
    visible = (distance >= 0) & (distance < (config.get("sliding_window") or len(tokens)))

    def norm(x, name):
        if f"{name}.weight" not in weights:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def project(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def rope(x):
        turned = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(x, name):
        q, k, v = (project(x, f"{name}.{role}_proj").reshape(len(x), -1, dim) for role in "qkv")
        q, k = rope(norm(q, f"{name}.q_norm")), rope(norm(k, f"{name}.k_norm"))
        k, v = (np.repeat(cached.astype(CACHE_TYPE), heads // kv_heads, 1) for cached in (k, v))
        scores = np.exp(np.einsum("thd,shd->hts", q, k) / np.sqrt(dim)) * visible
        mixed = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        return project(mixed.reshape(len(x), -1), f"{name}.o_proj")

    def feed_forward(x, name):
        gate = project(x, f"{name}.gate_proj")
        return project(gate / (1 + np.exp(-gate)) * project(x, f"{name}.up_proj"), f"{name}.down_proj")

    x, passes = weights["model.embed_tokens.weight"][tokens] if embeddings is None else embeddings, []
    for loop, remaining in enumerate(reversed(range(config.get("num_loops", config.get("total_ut_steps", 1))))):
        for layer in range(config["num_hidden_layers"]):
            at = f"model.layers.{layer}"
            x = x + norm(attention(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn"), f"{at}.input_layernorm_2")
            after = f"{at}.post_attention_layernorm"
            x = x + norm(feed_forward(norm(x, after), f"{at}.mlp"), f"{after}_2")
            x = hook(x, layer, loop)
        if not (remaining and config.get("skip_loop_final_norm")):
            x = norm(x, "model.norm")
        passes.append(x)
    return x @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T, np.stack(passes)
