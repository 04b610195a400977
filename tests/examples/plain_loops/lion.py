import plain
import torch

SETTINGS = plain.TRANSFORMER | {"optim": "lion", "beta2": 0.99}


def losses(weights, batches, folder):
    momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    found = []
    for inputs, targets in batches:
        loss = plain.cross_entropy(plain.logits(weights, inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        with torch.no_grad():
            for name, weight in weights.items():
                decay = 0.1 if weight.ndim > 1 else 0
                weight -= plain.LR * ((0.9 * momenta[name] + 0.1 * weight.grad).sign() + decay * weight)
                momenta[name] = 0.99 * momenta[name] + 0.01 * weight.grad
                weight.grad = None
        found.append(loss.item())
    return found
