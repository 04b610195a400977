import plain

SETTINGS = plain.TRANSFORMER | {"block": "looped", "n_layers": 4, "distinct_blocks": 2}


def losses(weights, batches, folder):
    def loss_of(inputs, targets, step):
        x = weights["embed_tokens.weight"][inputs]
        for layer in ["layers.0", "layers.1"] * 2:
            x = x + plain.attention(weights, f"{layer}.attn", plain.rms_norm(x, weights[f"{layer}.attn_norm.weight"]))
            x = x + plain.mlp(weights, f"{layer}.mlp", plain.rms_norm(x, weights[f"{layer}.mlp_norm.weight"]))
        return plain.cross_entropy(plain.rms_norm(x, weights["norm.weight"]) @ weights["lm_head.weight"].T, targets)

    return plain.train(weights, batches, loss_of)
