"""Prints the number of tokens that `pipeline` generates for each entry, with only torch and transformers."""

import json
import sys

from transformers import pipeline

PROMPT = "WPe2e4 BPe7e5"

for directory in sys.argv[1:]:
    generator = pipeline("text-generation", directory, trust_remote_code=True)
    prompt = f"{generator.tokenizer.bos_token} {PROMPT}"
    token_ids = generator(prompt, return_tensors=True)[0]["generated_token_ids"]
    print(json.dumps(len(token_ids) - len(generator.tokenizer(prompt).input_ids)))
