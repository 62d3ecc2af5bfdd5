"""Tiny language models from transformers' own classes, whose columns differ in size as a trained model's do."""

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from tools.tiny_models import tiny_config

SMALLER = {"hidden_size": 64, "n_embd": 64, "head_dim": 16, "intermediate_size": 96, "moe_intermediate_size": 96}


def build(model_type, **changes):
    torch.manual_seed(0)
    usual = tiny_config(model_type)
    smaller = {key: size for key, size in SMALLER.items() if key in vars(usual) and "kv_lora_rank" not in vars(usual)}
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **smaller | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):
                # A norm starts with a gain of 1, whether it stores 1 or 0.
                parameter += torch.randn_like(parameter).mul(0.5).exp() - 1
            elif name.endswith(("v_proj.weight", "up_proj.weight")):
                parameter *= torch.randn(len(parameter), 1).mul(0.5).exp()
    return model.to(torch.bfloat16).eval()


def save(model, folder):
    """With a tokenizer that reads each number as the token of that number."""
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({str(token): token for token in range(320)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def token_ids(count=64):
    return torch.randint(3, 300, (count,), generator=torch.Generator().manual_seed(1))


def write_text(path, ids):
    path.write_text(" ".join(map(str, ids.tolist())))
    return path
