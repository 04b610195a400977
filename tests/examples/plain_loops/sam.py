import plain
import torch

RADIUS = 0.2
SETTINGS = plain.TRANSFORMER | {"optim": "sam", "sam_radius": RADIUS}


def losses(weights, batches, folder):
    optimizer, found = plain.adamw(weights), []
    for inputs, targets in batches:
        loss = plain.cross_entropy(plain.logits(weights, inputs), targets)
        grads = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        climbed = {name: weight + RADIUS * grads[name] / norm for name, weight in weights.items()}
        optimizer.zero_grad()
        plain.cross_entropy(plain.logits(climbed, inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        found.append(loss.item())
    return found
