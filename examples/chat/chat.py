"""A conversation with the library in out/deploy/host: a line of input for each turn."""

import sys

from transformers import AutoTokenizer

from modelbuild.runtime import load

LIBRARY = "out/deploy/host"

model, tokenizer = load(LIBRARY), AutoTokenizer.from_pretrained(LIBRARY)
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    # All of the conversation is given again, and only what is new in it is computed.
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(input_ids=prompt, max_new_tokens=256)[0]
    messages.append({"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)})
    print(messages[-1]["content"], flush=True)
