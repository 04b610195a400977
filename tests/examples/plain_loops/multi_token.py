import plain

SETTINGS = plain.TRANSFORMER | {"objective": "multi_token"}


def losses(weights, batches, folder):
    def loss_of(inputs, targets, step):
        hidden, head = plain.hidden_states(weights, inputs), weights["lm_head.weight"]
        first = plain.cross_entropy(hidden @ head.T, targets)
        second = plain.cross_entropy(hidden[:, :-1] @ weights["objective.proj.weight"].T @ head.T, targets[:, 1:])
        return first + 0.3 * second * (plain.SEQ_LEN - 1) / plain.SEQ_LEN

    return plain.train(weights, batches, loss_of)
