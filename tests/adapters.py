"""Adapters that PEFT itself saves, and its own merge of them."""

import warnings

import peft
import torch
import transformers


def load(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=dtype)


def save_adapter(base, folder, size=0.02, **settings):
    """Every parameter that would be trained gets noise."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(load(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += size * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return folder


def merged(base, adapter, dtype=torch.float32):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load(base, dtype), adapter).merge_and_unload()
