"""usage: kilnlm generate MODEL (--prompt TEXT | --input FILE) [--max_new_tokens N] [--temperature T] [key=value ...]

Continue a prompt, or each `prompt` of a JSONL file. Where lines have a `reference` (a text or a list of them), each
answer is scored and the last line of output has the means. weights=ema uses the moving average."""

import json
import statistics
from typing import Any

from absl import flags
from tqdm import tqdm

from kilnlm.cli import parse_model_command
from kilnlm.config import read_arguments
from kilnlm.corpus.jsonl import checked_text, lines_of, parse_records, read_whole
from kilnlm.inference.scores import score
from kilnlm.messages import UserError, notice
from kilnlm.vocabulary import printable

REFERENCE_FIELDS = ("reference", "references", "answer", "answers")


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("prompt", None, "the text to continue; an empty one starts a document", flag_values=values)
    flags.DEFINE_string("input", None, "a JSONL file of prompts", flag_values=values)
    flags.DEFINE_integer("max_new_tokens", 100, "default: 100", lower_bound=1, flag_values=values)
    flags.DEFINE_float("temperature", None, "0 is greedy (default: 0.8; with --input, 0)", 0, flag_values=values)
    flags.DEFINE_integer("top_k", None, "sample among so many likeliest tokens", lower_bound=1, flag_values=values)
    flags.DEFINE_float("top_p", 1.0, "sample among the fewest tokens with this probability", 0, 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "default: 0", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)
    if (values.prompt is None) == (values.input is None):
        raise UserError("generate needs one of --prompt TEXT and --input FILE")
    temperature = values.temperature
    if temperature is None:
        temperature = 0.0 if values.input else 0.8
    if not (values.top_p > 0 and temperature >= 0):
        raise UserError("--top_p must be above 0, and --temperature at least 0")
    try:
        checked_text(values.prompt or "", "prompt")
    except ValueError as error:
        raise UserError(f"--prompt is {error}") from None
    records = read_prompts(values.input) if values.input else [(values.prompt, [])]

    from kilnlm.inference.decoding import Sampling, generate, require_causal
    from kilnlm.transfer.load import open_with_values
    from torch_utils import pytorch_setup

    source = open_with_values(name, read_arguments(overrides))
    tokenizer = source.tokenizer()
    assert source.vocabulary
    eot_id = source.vocabulary.eot_id
    prompts = [[*source.vocabulary.start_ids, *tokenizer.encode(prompt).tolist()] or [eot_id] for prompt, _ in records]
    if n_long := sum(len(prompt) > source.settings.seq_len for prompt in prompts):
        notice(f"warning: {n_long} prompt(s) of over {source.settings.seq_len} tokens: the model sees only their end")
    model = source.load().to(pytorch_setup(source.settings).device)
    require_causal(model)
    how = Sampling(
        values.max_new_tokens,
        n_ids=source.vocabulary.size,
        temperature=temperature,
        top_k=values.top_k,
        top_p=values.top_p,
        seed=values.seed,
        stop_id=eot_id,
        more_stop_ids=source.stop_ids,
    )
    start_ids = source.vocabulary.start_ids
    answers: list[list[int]] = [[] for _ in prompts]

    def answer(number: int, final: bool) -> str:
        """The text so far, without a character that is still incomplete.

        It is decoded together with the end of the prompt, since some tokenizers drop a leading space.
        """
        context = [id for id in prompts[number][-4:] if id not in (eot_id, *start_ids)]
        raw = tokenizer.to_bytes(context + answers[number]).removeprefix(tokenizer.to_bytes(context))
        text = raw.decode(errors="replace")
        return text if final else text.rstrip("\ufffd")

    if not values.input:
        print(printable(values.prompt), end="", flush=True)
        shown = 0
        for _, id in generate(model, {0: prompts[0]}, how):
            answers[0].append(id)
            text = answer(0, final=False)
            print(printable(text[shown:]), end="", flush=True)
            shown = max(shown, len(text))
        print(printable(answer(0, final=True)[shown:]))
        return

    for number, id in tqdm(generate(model, dict(enumerate(prompts)), how), unit="token", disable=None):
        answers[number].append(id)
    print_answers(records, [answer(number, final=True) for number in range(len(prompts))])


def print_answers(records: list[tuple[str, list[str]]], answers: list[str]) -> None:
    scores = [
        score(text, references) if references else {} for (_, references), text in zip(records, answers, strict=True)
    ]
    for (prompt, _), text, figures in zip(records, answers, scores, strict=True):
        print(json.dumps({"prompt": prompt, "completion": text} | figures))
    if scored := list(filter(None, scores)):
        print(
            json.dumps({"n_scored": len(scored)} | {key: statistics.fmean(s[key] for s in scored) for key in scored[0]})
        )


def read_prompts(name: str) -> list[tuple[str, list[str]]]:
    return parse_records(name, lines_of(read_whole(name)), _record)


def _record(record: dict[str, Any]) -> tuple[str, list[str]]:
    if "prompt" not in record:
        raise ValueError(f"no field 'prompt'; the fields are {', '.join(map(repr, record)) or 'none'}")
    found: Any = next((record[field] for field in REFERENCE_FIELDS if record.get(field) is not None), [])
    references = [str(item) if type(item) is int else item for item in (found if isinstance(found, list) else [found])]
    return checked_text(record["prompt"], "prompt"), [checked_text(item, "reference") for item in references]
