"""Records what transformers computes for a real chat model, for tests/it/real_models.rs.

Usage: python tools/transformers_reference.py OWNER/REPO tests/fixtures/reference/NAME.json
Needs torch and transformers.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

# A system message keeps today's date out of the templates that would print it.
MESSAGES: list[dict[str, str]] = [
    {"role": "system", "content": "You are a concise assistant."},
    {"role": "user", "content": "What is the capital of France, and what is it known for?"},
]
# Digits, white space, contractions and scripts are where tokenizers differ.
TEXT = "I'LL pay  1234567 €, don't you'd?\n\n\tfn main() {\r\n    x  42½ }  naïve e\u0301 中文 🦀🦀 Привет  "
TOP = 5
NEW_TOKENS = 24


def record(repo: str) -> dict[str, object]:
    # AutoTokenizer would swap SmolLM2's digit splitting, which tokenizer.json asks for, for GPT-2's rule.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(repo)
    model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32, attn_implementation="eager")
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    with torch.inference_mode():
        top = model(**prompt).logits[0].topk(TOP)
        output = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    # How far transformers strays from itself in 16 bits: the yardstick for kernels that use them.
    model = AutoModelForCausalLM.from_pretrained(repo, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.inference_mode():
        rounded = model(**prompt).logits[0].float().gather(1, top.indices)
    tokens: list[int] = prompt["input_ids"][0].tolist()
    continuation: list[int] = output[0, len(tokens) :].tolist()
    return {
        "source": f"transformers {transformers.__version__}, torch {torch.__version__}, float32",
        "model": f"hf:{repo}",
        "text": TEXT,
        "text_tokens": tokenizer.encode(TEXT, add_special_tokens=False),
        "messages": MESSAGES,
        "tokens": tokens,
        "top_tokens": top.indices.tolist(),
        "top_logits": [[round(logit, 4) for logit in row] for row in top.values.tolist()],
        "bfloat16_error": round(((rounded - top.values).norm() / top.values.norm()).item(), 5),
        "continuation": continuation,
        "continuation_text": tokenizer.decode(continuation, skip_special_tokens=True),
    }


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    members = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record(sys.argv[1]).items())
    Path(sys.argv[2]).write_text("{\n" + ",\n".join(members) + "\n}\n")


if __name__ == "__main__":
    main()
