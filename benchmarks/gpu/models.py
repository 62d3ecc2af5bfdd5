"""What runs a model, on the GPU beside the CPU: GPTQ, `tune` and `--logits`."""

import shutil
import time
from pydoc_data.topics import topics

import torch
import transformers

import qconvert
from benchmarks import checkpoints
from benchmarks.gpu.whole import GPU, verdict
from benchmarks.predictions import TOPICS

MEASURING_TOLERANCE = 0.05  # of one checkpoint's KL on both devices
FITTING_TOLERANCE = 0.25  # sums in another order tip some roundings, so two fits are alike only as a whole
GOAL_MINUTES, GOAL_LAYERS = 10, 32
BATCH, WINDOW = 16, 128


def text_of(is_held_out):
    """Python's language reference, which needs no download. A few topics are kept for measuring."""
    return "\n\n".join(text for name, text in topics.items() if (name in TOPICS) == is_held_out)


def text_file(folder, is_held_out):
    path = folder / ("held-out.txt" if is_held_out else "fitting.txt")
    path.write_text(text_of(is_held_out), encoding="utf-8")
    return path


def trained(folder, layers, steps, device):
    """Trains a small Llama on bytes, and saves it in BF16."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(checkpoints.TINY_LLAMA, num_hidden_layers=layers)
    model = transformers.LlamaForCausalLM(config).to(device, torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.TINY_LLAMA)
    windows = torch.tensor(tokenizer(text_of(is_held_out=False)).input_ids).unfold(0, WINDOW, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"A Llama with {model.num_parameters():,} parameters, trained to {loss.item():.2f} nats a byte.\n")
    model.to("cpu", torch.bfloat16).save_pretrained(folder)
    return checkpoints.with_tokenizer(folder)


def seconds_to_quantize(source, output, method, device, **options):
    started = time.perf_counter()
    qconvert.quantize(source, "nvfp4", activations="none", output=output, method=method, device=device, **options)
    return time.perf_counter() - started


def report_methods(model, scratch, tokens):
    """Makes NVFP4 weights by each method on each device, and measures them. Returns whether the devices agree."""
    fitting = {"text": text_file(scratch, is_held_out=False), "tokens": tokens}
    held_out = text_file(scratch, is_held_out=True)

    def kl(output, device):
        record = qconvert.verify(output, model, logits=True, text=held_out, tokens=tokens, device=device)
        return record["summary"]["logits"]["kl"]

    print(
        "| Method | KL, all on the CPU | Measured on the GPU | Made on the GPU | Seconds, CPU | Seconds, GPU | Agree |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    agreements = []
    for method in ("rtn", "gptq", "tune"):
        options = {} if method == "rtn" else fitting
        by_cpu, by_gpu = scratch / f"{method}-cpu", scratch / f"{method}-gpu"
        seconds = [
            seconds_to_quantize(model, by_cpu, method, "cpu", **options),
            seconds_to_quantize(model, by_gpu, method, GPU, **options),
        ]
        expected, measured, made = kl(by_cpu, "cpu"), kl(by_cpu, GPU), kl(by_gpu, "cpu")
        agrees = abs(measured / expected - 1) <= MEASURING_TOLERANCE and abs(made / expected - 1) <= FITTING_TOLERANCE
        agreements.append(agrees)
        cells = [*(f"{value:.3g}" for value in (expected, measured, made, *seconds)), "yes" if agrees else "no"]
        print(f"| {method} | {' | '.join(cells)} |")
    return all(agreements)


def report_gptq_time(scratch, tiny, widths, layers, tokens):
    """Times GPTQ on random weights. The whole depth would take the whole run, so two depths give a projection."""
    text = text_file(scratch, is_held_out=False)

    def seconds(depth, own_widths):
        source = checkpoints.with_tokenizer(checkpoints.dense(scratch / "source", depth, own_widths))
        took = seconds_to_quantize(source, scratch / "output", "gptq", GPU, text=text, tokens=tokens)
        shutil.rmtree(source)
        shutil.rmtree(scratch / "output")
        return took

    seconds(1, tiny)  # imports, starts CUDA and compiles
    print(f"NVFP4 weights, at widths of {widths.hidden:,} and {widths.inner:,}.\n\n| Layers | Seconds |\n|--:|--:|")
    times = {}
    for depth in (1, layers):
        times[depth] = seconds(depth, widths)
        print(f"| {depth} | {times[depth]:.1f} |")
    layer_seconds = (times[layers] - times[1]) / (layers - 1)
    minutes = (times[1] + (GOAL_LAYERS - 1) * layer_seconds) / 60
    how = "as measured" if layers == GOAL_LAYERS else "by projection"
    print(
        f"\nGoal: {GOAL_LAYERS} layers in under {GOAL_MINUTES} minutes on an H100. "
        f"At {minutes:.1f} {how}, it is {verdict(minutes < GOAL_MINUTES)}."
    )
