import plain
import safetensors.torch
import torch.nn.functional as F

SETTINGS = plain.TRANSFORMER | {"objective": "distillation", "teacher_weight": 0.7}


def prepare(lab):
    lab.run("teacher", **plain.TRANSFORMER, seed=7, lr=0.05)
    return {"teacher": lab.out / "teacher"}


def losses(weights, batches, folder):
    saved = safetensors.torch.load_file(folder / f"runs/teacher/ckpt_step_{plain.STEPS}/state.safetensors")
    teacher = {name.removeprefix("model."): tensor for name, tensor in saved.items()}

    def loss_of(inputs, targets, step):
        logits = plain.logits(weights, inputs)
        wanted = plain.logits(teacher, inputs).softmax(-1)
        divergence = F.kl_div(logits.log_softmax(-1), wanted, reduction="sum") / targets.numel()
        return 0.3 * plain.cross_entropy(logits, targets) + 0.7 * divergence

    return plain.train(weights, batches, loss_of)
