"""Times a whole transformers model before and after `glu_ext.patch`, and measures its memory.

    python -m bench.patch_model [NAME] [--dtypes fp32 bf16] [--cases decode prefill train]

The stock and the patched models share their weights and take turns. NAME is a model's name or
folder, or llama-1b-shape for random weights in the shape of Llama-3.2-1B.
"""

from __future__ import annotations

import argparse
import time
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import glu_ext
from glu_ext._measure.model_report import forward, generate, load, tokens_for, twin_of
from glu_ext._measure.timing import format_seconds, medians

from .tools import DTYPES, allocated

PROMPT_TOKENS, NEW_TOKENS = 8, 32
PATCHES: dict[str, dict[str, Any]] = {
    "patched": {},
    "linears": {"linears": True},
    "recompute": {"recompute": True},
}


def build(name: str, dtype: torch.dtype, device: str) -> Any:
    if name != "llama-1b-shape":
        return load(name, dtype, device)
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def decode(model: Any, ids: Tensor) -> Tensor:
    return generate(model.eval(), ids[:, :PROMPT_TOKENS], NEW_TOKENS)


@torch.no_grad()
def prefill(model: Any, ids: Tensor) -> Tensor:
    """Up to the first new token, which needs the logits of the last position only."""
    return generate(model.eval(), ids, 1) if model.can_generate() else forward(model.eval(), ids)


def train(model: Any, ids: Tensor) -> None:
    model.train()(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()


CASES = {"decode": decode, "prefill": prefill, "train": train}


def time_patching() -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    start = time.perf_counter()
    count = len(glu_ext.patch(model).patched)
    elapsed = format_seconds(time.perf_counter() - start)
    print(
        f"first patch, of {count} layers and {model.num_parameters() / 1e9:.1f}B weights: {elapsed}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=512, help="for prefill and train")
    parser.add_argument("--seconds", type=float, default=8, help="per case")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    time_patching()
    print(f"{options.name} on {options.device}, {torch.get_num_threads()} threads")
    print(f"{'':<26}{'time':>9}{'speed-up':>10}{'peak MB':>9}  (weights aside)")
    for dtype in options.dtypes:
        stock = build(options.name, DTYPES[dtype], options.device)
        models = {"stock": stock, **{label: twin_of(stock) for label in PATCHES}}
        for label, arguments in PATCHES.items():
            glu_ext.patch(models[label], **arguments)
        ids = tokens_for(stock, options.tokens)
        for case in options.cases:
            if case == "decode" and not stock.can_generate():
                continue
            labels = [label for label in models if label != "recompute" or case == "train"]
            calls = {label: partial(CASES[case], models[label], ids) for label in labels}
            times = medians(calls, device=options.device, seconds=options.seconds)
            for label, call in calls.items():
                peak = "" if case == "decode" else f"{allocated(options.device, call)[1] / 1e6:.0f}"
                cells = f"{format_seconds(times[label]):>9}{times['stock'] / times[label]:9.2f}x"
                print(f"{dtype:<6}{case:<9}{label:<11}{cells}{peak:>9}", flush=True)


if __name__ == "__main__":
    main()
