"""Small models of real architectures, with weights large enough to reach their clamps."""

import importlib
import importlib.util
import sys
import types

import pytest
import torch
from torch import nn

COMMON = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = COMMON | ENCODER | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MOE = DECODER | {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER,
    "gemma3_text": DECODER,
    "phi3": DECODER,
    "t5": COMMON
    | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
    "modernbert": COMMON
    | ENCODER
    | {"intermediate_size": 48, "cls_token_id": 1, "sep_token_id": 2},
    "dinov2": ENCODER
    | {"use_swiglu_ffn": True, "image_size": 8, "patch_size": 4, "qkv_bias": False},
    "mixtral": MOE | {"num_local_experts": 4},
    "qwen3_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 16},
    "deepseek_v3": MOE
    | {"n_routed_experts": 4, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "gpt_oss": MOE | {"num_local_experts": 4},
    "llama4_text": MOE | {"num_local_experts": 4, "intermediate_size_mlp": 48},
}


def tiny(name, **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    auto = {"t5": "ForSeq2SeqLM", "modernbert": "ForMaskedLM", "dinov2": ""}.get(
        name, "ForCausalLM"
    )
    model = getattr(transformers, f"AutoModel{auto}").from_config(config)
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1 and any(part in key for part in ("mlp", "Dense", "feed_forward")):
            nn.init.normal_(parameter, std=0.05 if "down" in key or "o.weight" in key else 0.8)
    return model.eval()


def batch(model, rows=2):
    device = next(model.parameters()).device
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(rows, 3, 8, 8).to(device, model.dtype)}
    ids = torch.randint(3, 64, (rows, 7)).to(device)
    return {"input_ids": ids, "labels": ids}


def timm_mlps():
    """timm.layers.mlp, without the rest of timm, which needs torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None:
        pytest.skip("timm is not installed")
    package = sys.modules.setdefault("timm_layers", types.ModuleType("timm_layers"))
    package.__path__ = [f"{spec.submodule_search_locations[0]}/layers"]
    return importlib.import_module("timm_layers.mlp")
