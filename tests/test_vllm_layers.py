"""What the plug-in adds to vLLM, with vLLM's own layers, loaders and passes, on a GPU or its stand-in."""

import logging
import pickle

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("vllm")

import vllm_host  # noqa: E402
from fusion_cases import epilogues  # noqa: E402
from runtime_host import fresh, gpu, problems  # noqa: E402, F401
from torch.nn import functional as F  # noqa: E402
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context  # noqa: E402
from vllm.config import VllmConfig  # noqa: E402
from vllm.config.device import DeviceConfig  # noqa: E402
from vllm.config.utils import Range  # noqa: E402
from vllm.logger import _print_info_once  # noqa: E402
from vllm.model_executor.layers import activation, layernorm, linear  # noqa: E402
from vllm.model_executor.layers.quantization.fp8 import Fp8Config  # noqa: E402
from vllm_decode import MODELS  # noqa: E402
from vllm_host import EXPERTS, HIDDEN, INNER, TOP_K, load_experts, load_linear, quant_config  # noqa: E402

from gemmpick import runtime  # noqa: E402
from gemmpick.gemm.nibbles import E2M1_VALUES  # noqa: E402
from gemmpick.hooks.vllm_plugin import register  # noqa: E402
from gemmpick.hooks.vllm_plugin.weights import would_run  # noqa: E402
from gemmpick.model.picking.sources import Sources  # noqa: E402
from gemmpick.runtime.chooser import Chooser  # noqa: E402

SLOT = "post_grad_custom_post_pass"


@pytest.fixture
def plugged_in(request, monkeypatch):
    if vllm_host.DEVICE == "cpu":
        request.getfixturevalue("gpu")
    monkeypatch.setenv("GEMMPICK_ENABLE", "1")
    runtime.configure(min_gain=0, wait=True)
    register()


@pytest.fixture
def engine(plugged_in, monkeypatch):
    torch._dynamo.reset()
    with vllm_host.engine(monkeypatch) as config, torch.no_grad():
        yield config


def assert_near(got, exact, name):
    assert got.shape == exact.shape and got.dtype == torch.bfloat16
    assert (got - exact).norm() <= (0.06 if name == "fp8" else 0.01) * exact.norm()


def gate_up_layer(name, **options):
    options = {"bias": False, "quant_config": quant_config(name), "return_bias": False} | options
    return linear.MergedColumnParallelLinear(HIDDEN, [INNER, INNER], prefix="gate_up_proj", **options)


@pytest.mark.parametrize("name", ["fp8", "gptq", "desc_act", "awq", "symmetric", "asymmetric"])
def test_quantised_linear_layers_run_on_our_kernels(engine, name):
    layer = gate_up_layer(name, bias=True)
    weight, x = load_linear(layer, name), torch.randn(5, HIDDEN)
    exact = x.float() @ weight.T + layer.bias.normal_()
    runtime.reset_counts()
    assert_near(layer(x), exact, name)
    (problem,) = problems()
    assert (problem.b_dtype or problem.scaling, problem.epilogue) == (
        "block" if name == "fp8" else "int4",
        "bias",
    )
    assert sum(each.nbytes for each in layer.parameters()) < weight.numel() * (1.1 if name == "fp8" else 0.6)


@pytest.mark.parametrize(("losing", "is_ours"), [({512}, True), ({16}, False), ({512, 2048}, False)])
def test_a_layer_stays_with_vllm_if_we_would_lose_in_decode_or_on_prompts(
    engine, monkeypatch, losing, is_ours
):
    monkeypatch.setattr(Chooser, "would_run", lambda _, request: request.problem.m not in losing)
    assert would_run(n=HIDDEN, k=HIDDEN, dtype="fp8_e4m3", scaling="block") == is_ours


def test_the_benchmarks_fp8_mixture_keeps_its_routers_in_16_bits(engine):
    config = Fp8Config.from_config(MODELS["qwen3-30b-a3b-fp8"]["quantization_config"])
    router, other = (
        linear.ReplicatedLinear(HIDDEN, INNER, quant_config=config, prefix=f"model.layers.11.{name}")
        for name in ("mlp.gate", "self_attn.o_proj")
    )
    assert (router.weight.dtype, other.weight.dtype) == (torch.bfloat16, torch.float8_e4m3fn)


def routing():
    weights, indexes = torch.rand(5, EXPERTS).float().topk(TOP_K)
    return torch.randn(5, HIDDEN), weights, indexes.int()


def mixed(x, weights, indexes, expert):
    rows = [
        sum(w * expert(row.float(), e) for w, e in zip(*own, strict=True))
        for row, *own in zip(x, weights, indexes, strict=True)
    ]
    return torch.stack(rows)


@pytest.mark.parametrize("name", [None, "fp8", "gptq", "awq", "symmetric", "asymmetric"])
def test_experts_run_on_our_kernels(engine, name):
    layer = vllm_host.routed_experts(name)
    (gate, up, down), tokens = load_experts(layer, name), routing()
    exact = mixed(*tokens, lambda x, e: down[e] @ (F.silu(gate[e] @ x) * (up[e] @ x)))
    runtime.reset_counts()
    assert not layer.quant_method.is_monolithic
    assert_near(layer.forward_modular(*tokens), exact, name)
    assert [(each.experts, each.epilogue) for each in problems()].count((EXPERTS, "swiglu")) == 1
    assert runtime.counts() == (2, {})


def test_gpt_osss_experts_run_on_our_kernels_without_padding(engine):
    layer, dense = vllm_host.routed_experts("mxfp4", inner=96, has_bias=True, activation="swigluoai"), []
    for prefix in "w13", "w2":
        codes, scales = getattr(layer, f"{prefix}_weight").random_(), getattr(layer, f"{prefix}_weight_scale")
        values = torch.tensor(E2M1_VALUES).float()[
            torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        ]
        weight = values * (scales.random_(121, 124).float() - 127).exp2().repeat_interleave(32, -1)
        dense.append((weight, getattr(layer, f"{prefix}_bias").normal_().float()))
    assert dense[0][0].shape == (EXPERTS, 2 * 96, HIDDEN)
    layer.quant_method.process_weights_after_loading(layer)

    def expert(x, e):
        both = dense[0][0][e] @ x + dense[0][1][e]
        gate, up = both[::2].clamp(max=7), both[1::2].clamp(-7, 7)
        return dense[1][0][e] @ ((up + 1) * gate * (1.702 * gate).sigmoid()) + dense[1][1][e]

    tokens = routing()
    assert_near(layer.forward_modular(*tokens), mixed(*tokens, expert), "mxfp4")
    assert {each.b_dtype for each in problems() if each.experts > 1} == {"mxfp4"}


def test_vllm_keeps_what_our_kernels_would_not_run(engine, monkeypatch):
    monkeypatch.setattr(Sources, "has_measured", lambda *_: False)
    runtime.configure()
    assert "gemmpick" not in type(gate_up_layer("gptq").quant_method.kernel).__module__
    assert "gemmpick" not in type(gate_up_layer("fp8").quant_method.fp8_linear).__module__
    assert type(vllm_host.routed_experts("gptq").quant_method).__module__.startswith("vllm")
    engine.compilation_config.static_forward_context.clear()
    load_experts(layer := vllm_host.routed_experts(None), None)
    monkeypatch.setattr(layer.quant_method, "apply", lambda **_: "vLLM's")
    assert layer.forward_modular(*routing()) == "vLLM's"


@pytest.mark.parametrize(
    ("name", "norm", "written_out"),
    [
        (None, "RMSNorm", False),
        (None, "GemmaRMSNorm", True),
        ("awq", "RMSNorm", True),
        ("fp8", "RMSNorm", False),
    ],
)
def test_the_pass_fuses_what_lies_between_two_attentions(
    engine, monkeypatch, tmp_path, name, norm, written_out
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = {"bias": False, "quant_config": quant_config(name), "return_bias": False}
    out, down = (linear.RowParallelLinear(k, HIDDEN, **options) for k in (HIDDEN, INNER))
    gate_up, qkv = gate_up_layer(name), gate_up_layer(name, bias=True)
    norms = [getattr(layernorm, norm)(HIDDEN) for _ in range(2)]
    for layer in out, gate_up, down, qkv:
        load_linear(layer, name)
    for vector in qkv.bias, *(each.weight for each in norms):
        vector.normal_()
    gate = activation.SiluAndMul.forward_native if written_out else vllm_host.silu_and_mul

    def piece(heard, residual):
        x, residual = norms[0](out(heard), residual)
        x, residual = norms[1](down(gate(gate_up(x))), residual)
        return qkv(x), residual

    stock = piece(*(inputs := [torch.randn(5, HIDDEN) for _ in range(2)]))
    runtime.reset_counts()
    for got, wanted in zip(vllm_host.run_compiled(engine, piece, inputs), stock, strict=True):
        assert (got - wanted).norm() <= (0.06 if name == "fp8" else 0.015) * wanted.norm()
    fused = {"swiglu": 1} if name == "fp8" else {"residual_norm": 2, "rms swiglu": 1, "rms bias": 1}
    assert epilogues(runtime.usage()) == fused


def test_the_pass_fuses_the_graphs_of_vllms_own_model_and_says_so(plugged_in, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(logging.getLogger("vllm.gemmpick"), "handlers", [caplog.handler])
    _print_info_once.cache_clear()
    torch._dynamo.reset()
    with vllm_host.qwen2(monkeypatch, tmp_path) as model:
        tokens, positions = torch.randint(512, (5,)), torch.arange(5)
        stock = model.forward(tokens, positions)
        runtime.reset_counts()
        assert (model(tokens, positions) - stock).norm() <= 0.015 * stock.norm()
    assert epilogues(runtime.usage()) == {"residual_norm": 3, "rms swiglu": 2, "rms bias": 1}
    assert "2 norms fused" in caplog.text and "1 norm left alone: no linear layer" in caplog.text


def test_the_pass_is_in_the_configuration_and_in_its_hash(plugged_in):
    seen = []
    config = VllmConfig(device_config=DeviceConfig(vllm_host.DEVICE))
    sent, digest = pickle.loads(pickle.dumps(config)), config.compute_hash()
    assert sent.compute_hash() == digest
    config.__post_init__()  # as when vLLM copies a configuration
    assert config.compilation_config.inductor_compile_config[SLOT].former is None
    runtime.configure(min_gain=0.5)
    assert config.compute_hash() != digest
    options = {"inductor_compile_config": {SLOT: CallableInductorPass(seen.append, "theirs")}}
    config = VllmConfig(device_config=DeviceConfig(vllm_host.DEVICE), compilation_config=options)
    with pass_context(Range(1, 8)):
        config.compilation_config.inductor_compile_config[SLOT](graph := torch.fx.Graph())
    assert seen == [graph]
