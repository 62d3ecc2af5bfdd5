"""Adapters that PEFT itself saves, and what the model computes with them loaded."""

import warnings

import peft
import torch
import transformers

from tools.tiny_models import inputs_for


def load(folder, dtype=torch.float32):
    """As the class that its config names. No parameter may be missing from the files, and none left over."""
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    return model


def train(model, folder, size=0.02, save_embedding_layers="auto", **settings):
    """Adds noise to every parameter that would be trained, saves the adapter, and returns the unmerged PeftModel."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data += size * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval()


def save_adapter(base, folder, size=0.02, **settings):
    train(load(base), folder, size, **settings)
    return folder


def merged(base, adapter, dtype=torch.float32):
    """PEFT's own merge."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load(base, dtype), adapter).merge_and_unload()


@torch.no_grad()
def outputs(model):
    """Its logits, or its last hidden states. The text has the first and last tokens of its vocabulary."""
    inputs = inputs_for(model)
    config = model.config.get_text_config()
    for key in inputs.keys() & {"input_ids", "decoder_input_ids"}:
        inputs[key][:, 6:9] = torch.tensor([3, 4, config.vocab_size - 2])
    if config.model_type in ("bart", "t5") and "Classification" in type(model).__name__:
        inputs["input_ids"][:, -1] = config.eos_token_id
    return model(**inputs)[0]
