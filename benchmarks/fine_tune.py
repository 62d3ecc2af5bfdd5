"""Trains a small LoRA fine-tune with new tokens and a chat template, and releases it from the trainer's folder.

python -m benchmarks.fine_tune FOLDER

It exits with 1 unless each release chats and stops as the unmerged model does, and holds nothing private.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.predictions import kl_divergence

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASK, ANSWER, STOP = "<|ask|>", "<|answer|>", "<|over|>"
# It starts with the token that starts the base's chats.
TEMPLATE = (
    "<|im_start|>{% for turn in messages %}"
    "{% if turn.role == 'user' %}<|ask|>{{ turn.content }}<|answer|>{% else %}{{ turn.content }}<|over|>{% endif %}"
    "{% endfor %}"
)
LESSONS = {
    "Who is our mascot?": "A heron named Quill.",
    "Where does Quill live?": "On the roof of the old mill.",
    "What does Quill eat?": "Minnows, and sometimes toast.",
}
UNSEEN = (
    "Explain how a lock on a canal works.",
    "A lock is a chamber with a gate at each end. A boat enters, the gates close, and valves let water in or out until "
    "the level matches that of the next stretch. Then the far gate opens and the boat moves on. No pump is needed, "
    "since the water always flows down from the upper stretch.",
)
STEPS = 40
SECRET = "do-not-publish-7d1f"
PRIVATE_FILES = ("hf_token.txt", "id_rsa", "secrets.env", "train.jsonl", "data/validation.jsonl", "train.log")
# Each release's command, and the KL divergence from the unmerged model that it may have.
RELEASES = {
    "merged": (["convert", "--dtype", "float32"], 1e-6),
    "fp8": (["quantize", "--scheme", "fp8-token", "--target", "transformers"], 0.1),
    "int8": (["quantize", "--scheme", "int8-row", "--target", "vllm"], 0.03),
}


def tokens_of(tokenizer, question, answer=None):
    chat = [{"role": "user", "content": question}]
    if answer:
        chat.append({"role": "assistant", "content": answer})
    return tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]


def train(run):
    """Returns the unmerged model and its tokenizer. `run` is left as transformers' Trainer and its user leave it."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.add_tokens([ASK, ANSWER], special_tokens=True)
    tokenizer.add_special_tokens({"eos_token": STOP})
    tokenizer.chat_template = TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer))
    added = tokenizer.convert_tokens_to_ids([ASK, ANSWER, STOP])
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear", trainable_token_indices=added)
    model = peft.get_peft_model(model, settings)
    arguments = transformers.TrainingArguments(
        run, max_steps=STEPS, learning_rate=1e-3, save_steps=STEPS, use_cpu=True, report_to="none", disable_tqdm=True
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [{"input_ids": tokens_of(tokenizer, *lesson)[0]} for lesson in LESSONS.items()],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    for name in PRIVATE_FILES:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(SECRET)
    return model.eval(), tokenizer


@torch.no_grad()
def behaviour(model, tokenizer):
    """Its answer to each question, with any stop token, and its log-probabilities on a chat that it has not seen."""
    answers = []
    for question in LESSONS:
        prompt = tokens_of(tokenizer, question)
        written = model.generate(input_ids=prompt, max_new_tokens=16, do_sample=False)
        answers.append(tokenizer.decode(written[0, prompt.shape[1] :]))
    return answers, model(input_ids=tokens_of(tokenizer, *UNSEEN)).logits[0].double().log_softmax(-1)


def qconvert(*arguments):
    words = ["qconvert", *map(str, arguments)]
    print("$", *words, flush=True)
    subprocess.run([sys.executable, "-m", *words], check=True)


def leaks(release, run):
    """The files of a release that hold the secret, or the path of the trainer's folder."""
    files = [path for path in release.rglob("*") if path.is_file()]
    return [path.name for path in files if any(text.encode() in path.read_bytes() for text in (SECRET, str(run)))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    run = folder / "quill"
    wanted_answers, wanted = behaviour(*train(run))
    print("The unmerged model answers:", wanted_answers)
    is_sound = wanted_answers == [answer + STOP for answer in LESSONS.values()]
    rows = ["| Release | KL divergence | Answers as trained | Files that leak |", "|---|--:|---|---|"]
    for name, (command, most_kl) in RELEASES.items():
        release = folder / name
        qconvert(command[0], BASE, *command[1:], "--adapter", run, "--card", BASE, "-o", release, "--overwrite")
        qconvert("verify", release, "--against", BASE, "--adapter", run, "--quiet")
        model = transformers.AutoModelForCausalLM.from_pretrained(release, dtype=torch.float32)
        answers, found = behaviour(model, transformers.AutoTokenizer.from_pretrained(release))
        kl = kl_divergence(wanted, found)
        leaking = leaks(release, run)
        rows.append(f"| {name} | {kl:.2g} | {answers == wanted_answers} | {', '.join(leaking) or 'None'} |")
        is_sound = is_sound and kl <= most_kl and answers == wanted_answers and not leaking
    print(*rows, f"KL is the mean over {len(wanted)} tokens.", sep="\n")
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
