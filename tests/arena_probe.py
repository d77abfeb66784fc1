"""Load entries as the arena does, with only torch and transformers, and print their last-position logits.

Usage: python arena_probe.py HISTORIES_AS_JSON ENTRY_DIRECTORY...
"""

import json
import sys

import torch

sys.modules.update(tinychess=None, chess=None)  # importing either now fails

from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

for directory in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True, device_map="auto").eval()
    max_length = model.config.n_ctx - 20
    answers = []
    for history in json.loads(sys.argv[1]):
        prompt = f"{tokenizer.bos_token} {history}".strip()
        token_ids = tokenizer(prompt, return_tensors="pt", truncation=True, max_length=max_length).input_ids
        with torch.no_grad():
            logits = model(input_ids=token_ids.to(model.device)).logits[0, -1]
        answers.append({"ids": token_ids[0].tolist(), "logits": logits.tolist()})
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(json.dumps({"params": parameter_count, "answers": answers}))
