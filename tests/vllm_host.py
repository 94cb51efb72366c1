"""Builds vLLM's real layers in one process. Without a GPU, its platform poses as an H100 with CPU tensors.

A test module imports this only once it knows that vLLM is installed.
"""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from vllm import ir
from vllm.compilation.backends import VllmBackend
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.device import DeviceConfig
from vllm.config.utils import Range
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum

DEVICE = "cuda" if current_platform.is_cuda() else "cpu"
HIDDEN, INNER, EXPERTS, TOP_K = 256, 128, 4, 2


def compressed(symmetric):
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 64}
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}


_GPTQ = {"quant_method": "auto_gptq", "bits": 4, "group_size": 64, "sym": True}
_GPTQ["modules_in_block_to_quantize"] = ["gate_up_proj"]
CONFIGS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "gptq": _GPTQ | {"desc_act": False},
    "desc_act": _GPTQ | {"desc_act": True},
    "awq": {"quant_method": "auto_awq", "bits": 4, "group_size": 64, "zero_point": True},
    "symmetric": compressed(True),
    "asymmetric": compressed(False),
    "mxfp4": {"quant_method": "gpt_oss_mxfp4"},
}


def _pose_as_h100(monkeypatch):
    platform = type(current_platform)
    monkeypatch.setattr(platform, "_enum", PlatformEnum.CUDA)
    monkeypatch.setattr(platform, "device_type", "cpu")
    monkeypatch.setattr(
        platform, "get_device_capability", classmethod(lambda *_, **__: DeviceCapability(9, 0))
    )
    monkeypatch.setattr(platform, "supports_fp8", classmethod(lambda _: True))
    monkeypatch.setattr(platform, "num_compute_units", classmethod(lambda *_: 132))
    monkeypatch.setattr(platform, "get_device_name", classmethod(lambda *_: "NVIDIA H100"))
    monkeypatch.setattr(platform, "opaque_attention_op", classmethod(lambda _: True))
    attention = AttentionBackendEnum.TRITON_ATTN.get_path()
    monkeypatch.setattr(platform, "get_attn_backend_cls", classmethod(lambda *_, **__: attention))


@contextmanager
def engine(monkeypatch, config=None):
    """What a worker has set up by the time that it builds a model."""
    ends = {"is_first_rank": True, "is_last_rank": True}
    one_rank = SimpleNamespace(rank_in_group=0, world_size=1, all_reduce=lambda x: x, **ends)
    for group in "_TP", "_DP", "_PP", "_PCP", "_DCP":
        monkeypatch.setattr(parallel_state, group, one_rank)
    if config is None:
        config = VllmConfig(device_config=DeviceConfig(DEVICE))
        config.model_config = SimpleNamespace(
            dtype=torch.bfloat16, hf_text_config=None, quantization_config=None
        )
    if DEVICE == "cpu":
        _pose_as_h100(monkeypatch)
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with set_current_vllm_config(config), torch.device(DEVICE):
            yield config
    finally:
        torch.set_default_dtype(torch.float32)


def quant_config(name):
    return name and get_quantization_config(CONFIGS[name]["quant_method"]).from_config(dict(CONFIGS[name]))


def words(codes, order=range(8)):
    """Eight codes of the last side in each int32."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def checkpoint(name, n, k, groups=None):
    """One layer's tensors as its format stores them, and the weight that they stand for."""
    if name is None:
        weight = (torch.randn(n, k) * k**-0.5).bfloat16()
        return {"weight": weight}, weight.float()
    if name == "fp8":
        weight = torch.randn(n, k).to(torch.float8_e4m3fn)
        scales = (torch.rand(n // 128, k // 128).float() + 0.5) * k**-0.5
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return {"weight": weight, "weight_scale_inv": scales}, weight.float() * spread
    groups = torch.arange(k) // 64 if groups is None else groups
    codes, scales = torch.randint(16, (n, k)), ((torch.rand(n, k // 64) + 0.5) / (4 * k**0.5)).bfloat16()
    zeros = torch.randint(16, scales.shape) if name in ("awq", "asymmetric") else torch.full(scales.shape, 8)
    exact = (codes - zeros[:, groups]) * scales.float()[:, groups]
    if name == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(codes.T, order), "scales": scales.T, "qzeros": words(zeros.T, order)}, exact
    if name in ("gptq", "desc_act"):
        return {"qweight": words(codes).T, "scales": scales.T, "g_idx": groups.int()}, exact
    tensors = {"weight_packed": words(codes), "weight_scale": scales}
    return tensors | ({"weight_zero_point": words(zeros.T).T} if name == "asymmetric" else {}), exact


def load_linear(layer, name):
    """Through vLLM's loaders, a shard at a time. Returns the weight."""
    sizes, k, exact = layer.output_partition_sizes, layer.input_size, []
    groups = torch.randperm(k) // 64 if name == "desc_act" else None
    for shard, n in enumerate(sizes):
        tensors, weight = checkpoint(name, n, k, groups)
        exact.append(weight)
        for key, tensor in tensors.items():
            parameter = getattr(layer, key)
            parameter.weight_loader(parameter, tensor.contiguous(), *[shard] * (len(sizes) > 1))
    layer.quant_method.process_weights_after_loading(layer)
    return torch.cat(exact)


def routed_experts(name, **options):
    options |= {"quant_config": quant_config(name), "prefix": "experts"}
    return FusedMoE(EXPERTS, TOP_K, HIDDEN, options.pop("inner", INNER), **options).routed_experts


def load_experts(layer, name):
    """Returns the gate, up and down weights."""
    shapes = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
    exact = {shard: [] for shard in shapes}
    for expert in range(EXPERTS):
        for shard, shape in shapes.items():
            tensors, weight = checkpoint(name, *shape)
            exact[shard].append(weight)
            for key, tensor in tensors.items():
                parameter = getattr(layer, full := ("w2_" if shard == "w2" else "w13_") + key)
                parameter.weight_loader(parameter, tensor.contiguous(), full, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return [torch.stack(each) for each in exact.values()]


def _silu_and_mul(result, x):
    result.copy_(SiluAndMul.forward_native(x))


# vLLM's binaries load only beside a GPU. These few operators are what its Python looks for.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
for _name, _schema, _function in [
    ("silu_and_mul", "(Tensor! result, Tensor input) -> ()", _silu_and_mul),
    ("rotary_embedding", "(Tensor! query) -> ()", lambda _: None),
    ("cutlass_scaled_mm_supports_block_fp8", "(int capability) -> bool", lambda _: False),
    ("cutlass_scaled_mm_supports_fp8", "(int capability) -> bool", lambda _: False),
]:
    if not hasattr(torch.ops._C, _name):
        _LIBRARY.define(_name + _schema)
        _LIBRARY.impl(_name, _function, "CompositeExplicitAutograd")
_ACTIVATION = SimpleNamespace(op=torch.ops._C.silu_and_mul)


def silu_and_mul(x):
    return SiluAndMul.forward_cuda(_ACTIVATION, x)


def run_compiled(config, function, inputs):
    """With the Inductor options and passes that vLLM's own back end sets up, for any number of tokens."""
    backend = VllmBackend(config)
    backend.configure_post_pass()
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 0)
    with pass_context(Range(1, 8192)), ir.enable_torch_wrap(True):
        return torch.compile(function, fullgraph=True, options=backend.inductor_config)(*inputs)


@contextmanager
def qwen2(monkeypatch, folder):
    """vLLM's model with two layers, which its own back end splits at each attention and compiles.

    With no requests to describe, attention returns zeros.
    """
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 2, "vocab_size": 512}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    named = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(named | sizes))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    ModelRegistry.register_model("Qwen2ForCausalLM", Qwen2ForCausalLM)  # or another process inspects it
    config = VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16"),
        device_config=DeviceConfig(DEVICE),
        compilation_config={"backend": "inductor", "cudagraph_mode": "NONE", "compile_sizes": []},
    )
    with engine(monkeypatch, config), ir.enable_torch_wrap(True), torch.inference_mode():
        model = Qwen2ForCausalLM(vllm_config=config).model
        for weight in model.parameters():
            weight.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1)
        with set_forward_context(None, config):
            yield model
