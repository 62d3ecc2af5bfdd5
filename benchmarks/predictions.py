"""Running a trained decoder on held-out text in transformers, quickly on any CPU, and comparing its predictions."""

import gc
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download
from torch.overrides import TorchFunctionMode

TOPICS = ("exceptions", "import", "formatstrings", "comparisons", "types", "typesseq", "calls", "try")
SEQUENCE_TOKENS = 256


class MultiplyingInFp32(TorchFunctionMode):
    """Has linear layers multiply in FP32 and round the result, as a GPU's BF16 kernels do.

    On a processor without BF16 instructions, that is many times faster than torch's own BF16 product.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.nn.functional.linear:
            return function(*args, **(kwargs or {}))
        x, weight, *rest = *args, *(kwargs or {}).values()
        bias = [None if each is None else each.float() for each in rest]
        return function(x.float(), weight.float(), *bias).to(x.dtype)


def downloaded(model):
    """The folder of a model that is named by its folder or its Hub id."""
    if Path(model).exists():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"]))


def held_out_tokens(source, count):
    """A batch with the start of one topic of Python's language reference in each row."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = [" ".join(topics[name].split()) for name in TOPICS[: count // SEQUENCE_TOKENS]]
    return torch.tensor([tokenizer(text).input_ids[:SEQUENCE_TOKENS] for text in texts])


def log_probabilities(folder, tokens):
    """The next-token distributions of the checkpoint in this folder, as transformers loads and runs it."""
    gc.collect()  # a quantized model has cycles of references, so the last one may still be in memory
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    if found["missing_keys"] or found["unexpected_keys"]:
        raise SystemExit(f"transformers does not load {folder} whole: {found}")
    with torch.no_grad(), MultiplyingInFp32():
        return model(tokens).logits.float().log_softmax(-1)


def kl_divergence(source, other):
    """The mean over tokens, in nats, of two sets of log probabilities."""
    return (source.exp() * (source - other)).sum(-1).mean().item()
