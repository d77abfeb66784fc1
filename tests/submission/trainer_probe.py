"""Fine-tune entries with `Trainer`, using only torch and transformers, and print a JSON line for each.

Usage: python trainer_probe.py OUTPUT_DIRECTORY ENTRY_DIRECTORY...
"""

import json
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

GAMES = [
    "WPh2h4 BPd7d5 WRh1h3 BBc8h3(x) WPg2h3(x)",
    "WPh2h4 BPe7e5 WRh1h3",
    "WPh2h4 BPg7g5 WPh4g5(x) BPe7e6",
    "WPh2h4 BNg8f6",
]


@torch.no_grad()
def measure_model(model, batch):
    """Return the loss on `batch`, and the probability of the first move of `GAMES`."""
    first_move_ids = batch["input_ids"][:1, : 5 if model.config.model_type == "tinychess-board" else 2]
    first_move_loss = model.eval()(first_move_ids, labels=first_move_ids, num_items_in_batch=1).loss
    return {"loss": model(**batch).loss.item(), "probability": (-first_move_loss).exp().item()}


def fine_tune_entry(entry, output_directory):
    tokenizer = AutoTokenizer.from_pretrained(entry, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(entry, trust_remote_code=True)
    dataset = [tokenizer(game) for game in GAMES]
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    batch = collator(dataset)
    before = measure_model(model, batch)
    arguments = TrainingArguments(
        str(output_directory),
        learning_rate=3e-4,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, collator, dataset, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()

    options = {"output_hidden_states": True, "output_attentions": True}
    reloaded_model = AutoModelForCausalLM.from_pretrained(output_directory, trust_remote_code=True, **options)
    prompt = AutoTokenizer.from_pretrained(output_directory, trust_remote_code=True)(GAMES[1], return_tensors="pt")
    _, hidden_states, attentions = reloaded_model(**prompt, return_dict=False)
    generated = model.generate(**prompt, return_dict_in_generate=True, **options)
    return {
        "before": before,
        "after": measure_model(model, batch),
        "reloaded": measure_model(reloaded_model, batch),
        "hidden_state_counts": [len(hidden_states), len(generated.hidden_states[0])],
        "attention_counts": [len(attentions), len(generated.attentions[0])],
    }


if __name__ == "__main__":
    sys.modules.update(tinychess=None, chess=None)  # importing either now fails
    for directory in map(Path, sys.argv[2:]):
        print(json.dumps(fine_tune_entry(directory, Path(sys.argv[1]) / directory.name)))
