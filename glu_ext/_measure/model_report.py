"""`python -m glu_ext --model NAME`: what `patch` does to a transformers model, and gains."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._patch import patch
from .timing import Call, medians

PROMPT_TOKENS, NEW_TOKENS, LONG_TOKENS = 8, 24, 256
SECONDS_PER_ROW = 1.5
# Larger models are run in their checkpoint's dtype only, since float32 might not fit.
_SMALL_MODEL = 10**9
# Rounding alone stays far below this share of the largest output, in float32.
_FLOAT32_TOLERANCE = 1e-3


def load(name: str, dtype: torch.dtype | str, device: str) -> Any:
    """The model with its language-modelling head, if it has one."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    heads = {
        transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.AutoModelForMaskedLM: transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    }
    auto = next((a for a, known in heads.items() if type(config) in known), transformers.AutoModel)
    return auto.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device).eval()


def twin_of(model: Any) -> Any:
    """A copy that shares the parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def tokens_for(model: Any, count: int) -> Tensor:
    """One row of random tokens, the same each time."""
    config = model.config.get_text_config()
    count = min(count, getattr(config, "max_position_embeddings", count))
    generator = torch.Generator().manual_seed(0)
    return torch.randint(config.vocab_size, (1, count), generator=generator).to(model.device)


def forward(model: Any, ids: Tensor) -> Tensor:
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder)[0]


def generate(model: Any, ids: Tensor, count: int) -> Tensor:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, do_sample=False, num_beams=1, **lengths)


def _bytes_kept_for_backward(model: Any, ids: Tensor) -> int:
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
        forward(model.train(), ids)
    model.eval()
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def _row(label: str, before: float, after: float) -> None:
    print(f"  {label:<50}{before:9.1f}{after:9.1f}{after / before:8.2f}x", flush=True)


def _speed(label: str, tokens: int, run: Callable[[Any], object], stock: Any, fused: Any) -> None:
    calls: dict[str, Call] = {"before": partial(run, stock), "after": partial(run, fused)}
    times = medians(calls, device=stock.device, seconds=SECONDS_PER_ROW, min_rounds=3)
    _row(f"{label}, tokens/s", tokens / times["before"], tokens / times["after"])


@torch.no_grad()
def _compare(stock: Any) -> bool:
    """Print one dtype's table, and return whether the outputs agree."""
    fused = twin_of(stock)
    patch(fused)
    ids = tokens_for(stock, LONG_TOKENS)
    count = ids.shape[1]
    expected, got = (forward(model, ids).float() for model in (stock, fused))
    error = float((got - expected).abs().max() / expected.abs().max())
    same = int((got.argmax(-1) == expected.argmax(-1)).sum())
    print(f"\n{str(stock.dtype).removeprefix('torch.')} on {stock.device}, with random tokens")
    print(f"  outputs differ by at most {error:.1e} of the largest;", end=" ")
    print(f"the top one is the same at {same} of {count} positions")
    if stock.dtype is torch.float32 and not error <= _FLOAT32_TOLERANCE:
        print("  MISMATCH: that is more than rounding explains")
        return False
    print(f"  {'':<50}{'before':>9}{'after':>9}")
    if stock.can_generate():
        decode = partial(generate, ids=ids[:, :PROMPT_TOKENS], count=NEW_TOKENS)
        _speed(f"generating {NEW_TOKENS} tokens", NEW_TOKENS, decode, stock, fused)
    _speed(f"reading {count} tokens", count, partial(forward, ids=ids), stock, fused)
    before = _bytes_kept_for_backward(stock, ids) / 1e6
    _row(
        f"training on {count} tokens, MB kept for backward",
        before,
        _bytes_kept_for_backward(fused, ids) / 1e6,
    )
    patch(fused, recompute=True)
    _row("the same with recompute=True", before, _bytes_kept_for_backward(fused, ids) / 1e6)
    return True


def main(name: str) -> int:
    """Returns the exit status: 1 if the outputs disagree, 2 if the model can't be loaded."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = load(name, "auto", device)
    except (ImportError, OSError, ValueError) as error:
        hint = " (the `models` extra installs transformers)" * isinstance(error, ImportError)
        print(f"cannot load {name} as a hub name or a folder: {error}{hint}", file=sys.stderr)
        return 2
    size = model.num_parameters()
    print(f"{name}: {type(model).__name__}, {size / 1e6:.0f}M parameters")
    report = patch(twin_of(model))
    print(report)
    if not report.patched:
        return 0
    if model.main_input_name != "input_ids" or not hasattr(
        model.config.get_text_config(), "vocab_size"
    ):
        print("Only text models are run and timed.")
        return 0
    if size > _SMALL_MODEL:
        return int(not _compare(model))
    del model
    return int(not all(_compare(load(name, d, device)) for d in (torch.float32, torch.bfloat16)))
