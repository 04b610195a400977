import plain
import torch
import torch.nn.functional as F

SETTINGS = {"model": "lstm", "lstm_width": plain.WIDTH}


def losses(weights, batches, folder):
    def norm(name, x):
        return F.layer_norm(x, [plain.WIDTH], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def lstm(name, x):
        state = cell = torch.zeros(plain.BATCH, plain.WIDTH)
        outputs = []
        for token in x.unbind(1):
            gates = F.linear(token, weights[f"{name}.weight_ih_l0"], weights[f"{name}.bias_ih_l0"])
            gates = gates + F.linear(state, weights[f"{name}.weight_hh_l0"], weights[f"{name}.bias_hh_l0"])
            write, keep, value, read = gates.chunk(4, dim=-1)
            cell = keep.sigmoid() * cell + write.sigmoid() * value.tanh()
            state = read.sigmoid() * cell.tanh()
            outputs.append(state)
        return torch.stack(outputs, dim=1)

    def loss_of(inputs, targets, step):
        table = weights["lm.embedding.weight"]
        x = table[inputs]
        for block in ("lm.blocks.0", "lm.blocks.1"):
            x = x + lstm(f"{block}.lstm", norm(f"{block}.norm", x))
        return plain.cross_entropy(norm("lm.norm", x) @ table.T, targets)

    return plain.train(weights, batches, loss_of)
