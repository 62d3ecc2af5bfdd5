"""GGUF is neither read nor written: llama.cpp's own converter knows each model's tokenizer."""

from qconvert.errors import InputError

ROUTE = "docs/llama-cpp.md has the route to llama.cpp"


def is_gguf(name: str) -> bool:
    return name.rstrip("/").lower().endswith(".gguf")


def input_error(label: str) -> InputError:
    """Returns the error for a source that is a GGUF file."""
    return InputError(f"{label} is GGUF, which qconvert does not read. Start from the safetensors model; {ROUTE}.")


def output_error(label: str) -> InputError:
    """Returns the error for an output that is named as a GGUF file."""
    return InputError(f"-o {label}: qconvert does not write GGUF. Give a folder, and convert that; {ROUTE}.")
