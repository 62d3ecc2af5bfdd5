"""Made-up entries for `summary.logits`, as a run of a decoder gives them."""

import random
import statistics

from qconvert.inference.uncertainty import standard_error

LAYER_ERRORS = (0.01, 0.012, 0.05, 0.045, None, 0.06, 0.08)


def logits_of(kl=0.02, noise=0.0, seed=0, scatter=0.5, **fields):
    """Returns a run whose mean is `kl`. Its parts vary by `scatter` with the text, and by `noise` with the seed."""
    text = random.Random(0)
    checkpoint = random.Random(seed)
    parts = [text.lognormvariate(0, scatter) * checkpoint.lognormvariate(0, noise) for _ in range(32)]
    parts = [kl * part / statistics.fmean(parts) for part in parts]
    layers = [{"name": f"model.layers.{index}", "error": error} for index, error in enumerate(LAYER_ERRORS)]
    return {
        "kl": kl,
        "kl_stderr": standard_error(parts),
        "kl_median": kl / 2,
        "kl_p99": kl * 10,
        "kl_max": kl * 100,
        "kl_parts": parts,
        "top1_agreement": 0.9,
        "perplexity": 9.0,
        "source_perplexity": 8.0,
        "tokens": 8176,
        "text": {"kind": "file", "name": "notes.txt"},
        "text_digest": "0123",
        "sequence_length": 512,
        "simulated": ["weights", "activations"],
        "layers": layers,
        **fields,
    }


def as_early(logits):
    """Returns only the fields that reports had before they gave a standard error."""
    kept = ("kl", "top1_agreement", "perplexity", "source_perplexity", "tokens", "text_digest")
    return {key: logits[key] for key in kept}
