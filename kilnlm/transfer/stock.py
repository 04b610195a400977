"""Convert a model and its tokenizer to the classes that transformers ships, with no code of kilnlm's."""

from typing import Any

import torch

from kilnlm.layers.hf_config import load_transformers
from kilnlm.layers.huggingface import CausalLM
from kilnlm.messages import UserError, first_line, import_extra
from kilnlm.plugins import listed
from kilnlm.tokenization import GPT2_NAME, located
from kilnlm.transfer.families import config_of, family_of, weights_of
from kilnlm.vocabulary import Vocabulary, byte_letters
from models import LanguageModel, Transformer


@torch.no_grad()
def stock_model(model: LanguageModel, eot_id: int | None) -> Any:
    """The model as a transformers model. A converted one is first checked to give the same logits."""
    cfg = model.cfg
    if not model.causal:
        raise UserError(f"objective={cfg.objective} is not causal, so this can't be exported as a causal model")
    if hasattr(model.objective, "logits"):
        what = (
            f"logit_softcap={cfg.logit_softcap}" if cfg.objective == "cross_entropy" else f"objective={cfg.objective}"
        )
        raise UserError(f"no stock architecture changes the logits as {what} does, so this can't be exported")
    if isinstance(model, CausalLM):
        if not type(model.lm).__module__.startswith("transformers.models."):
            raise UserError(f"model={model.cfg.model} needs code that stock transformers doesn't have")
        return model.lm
    if not isinstance(model, Transformer):
        raise UserError(f"no stock architecture computes model={cfg.model}, so this can't be exported")
    stock = _convert(model, eot_id).eval()
    length = 32 + (model.cfg.attention_window if "window" in listed(model.cfg.mixers) else 0)
    ids = torch.arange(min(model.cfg.seq_len, length))[None] % model.cfg.vocab_size
    if not torch.allclose(stock(ids).logits, model.logits(ids), rtol=1e-3, atol=1e-3):
        raise UserError(f"as a {stock.config.model_type}, this model gives other logits. Has models.py been edited?")
    return stock


def _convert(model: Transformer, eot_id: int | None) -> Any:
    cfg, transformers = model.cfg, load_transformers(model.cfg)
    if (family := family_of(cfg)) not in transformers.CONFIG_MAPPING:
        raise UserError(f"this is exported as a {family}, which needs transformers 5.2 or later")
    ids = {"bos_token_id": eot_id, "eos_token_id": eot_id, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **config_of(cfg, family), **ids)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # The stock class may have biases or a shared expert that this model lacks. At zero they have no effect.
    unused = (item for item in stock.state_dict().items() if item[0].endswith(".bias") or "shared_expert" in item[0])
    zeros = {key: torch.zeros_like(value) for key, value in unused}
    weights = {key: weight for key, weight in model.state_dict().items() if not key.startswith("objective.")}
    stock.load_state_dict(weights_of(cfg, family, weights) | zeros)
    return stock


def stock_tokenizer(vocabulary: Vocabulary) -> Any:
    """None if it has no Hugging Face form. Like `prepare`, it adds only the start token and parses no special ones."""
    transformers, tokenizers = (import_extra(name, "export") for name in ("transformers", "tokenizers"))
    if vocabulary.checksum == "bytes":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_letters(), []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
    elif vocabulary.digest or vocabulary.name == "gpt2":
        name = GPT2_NAME if vocabulary.checksum == "gpt2" else located(vocabulary).name
        try:
            backend = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
        except Exception as error:
            raise UserError(
                f"cannot load the tokenizer {name}; tokenizer= may name a copy: {first_line(error)}"
            ) from None
        backend.post_processor = None
    else:
        return None
    eot = start = backend.id_to_token(vocabulary.eot_id)
    if vocabulary.start_id is not None:
        start = backend.id_to_token(vocabulary.start_id)
        template = {"single": f"{start} $A", "special_tokens": [(start, vocabulary.start_id)]}
        backend.post_processor = tokenizers.processors.TemplateProcessing(**template)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=eot, split_special_tokens=True
    )
