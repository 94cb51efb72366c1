"""The compile pass and its operators, on the stand-in for a GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from fusion_cases import (  # noqa: E402
    GATES,
    INNER,
    NORMS,
    SPLITS,
    WIDTH,
    Block,
    Decoder,
    assert_as_exact,
    epilogues,
    inputs,
    llama_norm,
)  # fmt: skip
from runtime_host import emulated_products, emulated_steps, fresh, gpu, problems  # noqa: E402, F401
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._inductor import config  # noqa: E402
from torch._inductor.custom_graph_pass import CustomGraphPass  # noqa: E402
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch._inductor.fx_passes import pad_mm, post_grad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from gemmpick import runtime  # noqa: E402
from gemmpick.model.picking.sources import Sources  # noqa: E402
from gemmpick.runtime import dispatch, trials  # noqa: E402
from gemmpick.runtime.checkpoints import Layer  # noqa: E402
from gemmpick.runtime.chooser import Choice, Chooser  # noqa: E402
from gemmpick.runtime.fusion.rewriting import fuse  # noqa: E402
from gemmpick.runtime.packing import pack_layer  # noqa: E402
from gemmpick.runtime.verify import agree  # noqa: E402

FUSED_BLOCK = {"residual_norm": 2, "rms swiglu": 1, "rms none": 3}


@pytest.fixture(autouse=True)
def inference(gpu):
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def compiled(model, **options):
    """Inductor's decompositions and our pass, without the seconds that its own passes and compiler take."""
    graphs, lines = [], []

    def run_pass(module, _inputs):
        before = str(module.graph)
        lines.extend(fuse(module.graph))
        module.recompile()
        graphs.append([str(node.target) for node in module.graph.nodes if "gemmpick._" in str(node.target)])
        assert graphs[-1] or str(module.graph) == before
        return module

    backend = aot_autograd(fw_compiler=run_pass, decompositions=select_decomp_table())
    function = torch.compile(lambda *given: model(*given), backend=backend, fullgraph=True, **options)
    function.graphs, function.lines = graphs, lines
    return function


def check(model, arguments, function=None):
    """What ran fused."""
    runtime.reset_counts()
    assert_as_exact((function or compiled(model))(*arguments), model(*arguments), model, arguments)
    return epilogues(runtime.usage())


@pytest.mark.parametrize(
    ("norm", "gate", "split", "bias", "rows"),
    [
        ("llama", "silu", None, False, (2, 3)),
        ("gemma", "gelu", None, True, (1, 1)),
        ("torch", "silu", "chunk", True, (5,)),
        ("no weight", "by hand", "slices", False, (1,)),
        ("divided", "gelu", "split", False, (2, 3)),
    ],
)
def test_each_way_to_write_a_block_is_fused(norm, gate, split, bias, rows):
    block = Block(NORMS[norm], GATES[gate], SPLITS.get(split), bias).bfloat16()
    gated = "bias_" * bias + ("geglu" if gate == "gelu" else "swiglu")
    expected = {"residual_norm": 2, f"rms {gated}": 1, "rms bias" if bias else "rms none": 3}
    assert check(block, inputs(*rows)) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", {"rms swiglu": 2, "rms none": 4}),
        ("qwen2", {"rms swiglu": 2, "rms bias": 3, "rms none": 1}),
        ("qwen3", {"rms swiglu": 2, "rms none": 4}),
        ("gemma", {"rms geglu": 2, "rms none": 4}),
    ],
)
def test_transformers_models_are_fused(kind, expected):
    pytest.importorskip("transformers")
    assert check(Decoder(kind).bfloat16(), [torch.randint(256, (2, 3))]) == {"residual_norm": 4, **expected}


class HeldNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.epsilon = 0.5

    def forward(self, x, weight):
        return llama_norm(x, weight, self.epsilon)


def test_one_graph_decides_for_each_m(monkeypatch):
    monkeypatch.setattr(Chooser, "fusion_pays", lambda _, *requests: requests[0].problem.m <= 16)
    function = compiled(block := Block(HeldNorm()).bfloat16(), dynamic=True)
    assert check(block, inputs(7, 5), function) == {"residual": 2, "swiglu": 1}
    assert check(block, inputs(2, 3), function) == FUSED_BLOCK
    assert len(function.graphs) == 1


@pytest.mark.parametrize("declined", ["residual_norm", "rms", "bf16"])
def test_either_half_of_a_norm_may_fall_back(monkeypatch, declined):
    def choose(chooser, wish, wait, real=Chooser.choose):
        return (
            Choice(None, "no") if declined in wish.request.problem.family.name else real(chooser, wish, wait)
        )

    monkeypatch.setattr(Chooser, "choose", choose)
    ran = check(Block(bias=True).bfloat16(), inputs(4))
    assert ("residual_norm" in ran, "rms bias" in ran) == (declined == "rms", declined == "residual_norm")


def test_each_product_prefetches_the_next_weights_and_loads_its_own_early(gpu):
    block = Block(split=SPLITS["chunk"]).bfloat16()
    check(block, inputs(4))
    weights = [layer.weight for layer in (block.out, *block.ups, block.down, *block.qkv)]
    assert [call.b for call in gpu.calls] == [each.data_ptr() for each in weights]
    wanted = [(each.data_ptr(), each.nbytes) for each in weights[1:]]
    assert [(call.next_b, call.next_bytes) for call in gpu.calls] == [*wanted, (None, 0)]
    assert [(each.k, each.epilogue) for each in problems() if not each.constant_b] == [
        (WIDTH, "residual_norm")
    ]


@pytest.mark.parametrize("split", [None, "chunk"])
def test_a_bias_may_be_added_apart_as_inductor_does_on_a_gpu(split):
    block = Block(split=SPLITS.get(split), bias=True).bfloat16()
    for layer in block.ups:
        layer.forward = lambda x, layer=layer: layer.bias + F.linear(x, layer.weight)
    arguments = inputs(2, 3)
    torch.testing.assert_close(compiled(block)(*arguments), block(*arguments), rtol=0.03, atol=0.03)
    assert epilogues(runtime.usage())["rms bias_swiglu"] == 1


def test_the_real_kernels_run_a_fused_block(emulated_products):
    assert check(Block(bias=True).bfloat16(), inputs(3)) == {
        "residual_norm": 2,
        "rms bias_swiglu": 1,
        "rms bias": 3,
    }


def test_verify_has_torchs_result_for_each_fused_product():
    verdicts = []
    trials.set_check(lambda trial: verdicts.append(agree(trial.ours(), trial.torchs(), 0.01)))
    assert check(Block().bfloat16(), inputs(4)) == FUSED_BLOCK
    assert verdicts == [True] * 5


def test_fp16_gets_its_gate_and_keeps_its_norms():
    assert check(Block().half(), inputs(4, dtype=torch.half)) == {"swiglu": 1}


def test_batch_invariance_keeps_the_norms():
    runtime.configure(min_gain=0, batch_invariant=True)
    assert check(Block().bfloat16(), inputs(4)) == {"swiglu": 1}


def test_fp8_is_gated():
    a, b = (torch.randn(rows, WIDTH).to(torch.float8_e4m3fn) for rows in (16, 2 * INNER))
    scales, bias = (torch.rand(16, 1), torch.rand(1, 2 * INNER) / 4), torch.randn(2 * INNER).bfloat16()

    def layer(a, b):
        return GATES["silu"](*torch._scaled_mm(a, b.T, *scales, bias, out_dtype=torch.bfloat16).chunk(2, -1))

    exact = GATES["silu"](*((a.float() * scales[0]) @ (b.float().T * scales[1]) + bias).chunk(2, -1))
    torch.testing.assert_close(compiled(layer)(a, b), exact.bfloat16())
    assert epilogues(runtime.usage()) == {"bias_swiglu": 1}


def test_4_bit_layers_are_fused():
    block = Block(split=SPLITS["chunk"]).bfloat16()
    plain, arguments = Block(split=SPLITS["chunk"]).bfloat16(), inputs(4)
    plain.gammas = block.gammas
    for layer, dense in zip(block.modules(), plain.modules(), strict=True):
        if isinstance(layer, torch.nn.Linear):
            codes, scales = torch.randint(16, layer.weight.shape), torch.full((len(layer.weight), 1), 2**-6)
            dense.weight.copy_((codes - 8) * scales)
            weight = pack_layer(Layer(codes.byte(), scales), torch.bfloat16)
            layer.forward = lambda x, weight=weight: runtime.quantized_linear(x, weight)
    assert check(plain, arguments, compiled(block)) == FUSED_BLOCK
    assert {each.b_dtype for each in problems()} == {"int4"}


def _other_gates(x, w):
    a, b, c, d, e, f = (F.linear(x, w[i : i + 64]).chunk(2, -1) for i in range(6))
    return (
        F.gelu(a[0]) * a[1],  # with erf
        F.silu(b[1]) * b[0],
        F.silu(c[0]) * c[1] * 0 + c[1],
        F.silu(d[0].clamp(max=20)) * d[1],
        e[0] * (1.702 * e[0]).sigmoid() * e[1],
        F.silu(f[0].float()) * f[1],
        F.silu(F.linear(x, w)) * F.linear(x + 1, w),
        F.silu((g := F.linear(x, w[:64]))[:2]) * g[2:],
        F.silu((h := F.linear(x, w[:96]))[:, :32]) * h[:, 32:64],
    )


def _other_norms(x, w):
    def sums(i):
        return x + F.linear(x, w[i : i + WIDTH])

    gamma, changed = w[0], w * 2
    return (
        F.linear(normed := llama_norm(sums(0), gamma), w),
        normed,
        F.linear(F.layer_norm(sums(1), [WIDTH]), w),
        F.linear(sums(2) * (sums(3).square().mean(-1, keepdim=True) + 1e-6).rsqrt(), w),
        F.linear((s := sums(4)) * (s.square().mean(0, keepdim=True) + 1e-6).rsqrt(), w),
        F.linear(llama_norm(x[0] + F.linear(x, w[5 : 5 + WIDTH]), gamma), w),
        F.linear(llama_norm(x + F.linear(x, w[6 : 6 + WIDTH], gamma), gamma), w),
        F.linear(llama_norm(torch.add(x, F.linear(x, w[7 : 7 + WIDTH]), alpha=2), gamma), w),
        F.linear(llama_norm(sums(8), gamma), changed),
        F.linear(llama_norm(sums(9), gamma + 2), w),
        F.linear(llama_norm((product := F.linear(x, w[10 : 10 + WIDTH])) + x, gamma), w),
        product,
    )


@pytest.mark.parametrize("function", [_other_gates, _other_norms])
def test_what_only_looks_alike_is_left_alone(function):
    (function := compiled(function))(inputs(4)[0], inputs(INNER)[0])
    assert function.graphs == [[]]


def test_training_is_left_alone():
    with torch.enable_grad():
        (function := compiled(Block().bfloat16()))(*inputs(4))
    assert function.graphs == [[]]


@pytest.mark.parametrize(("measured", "min_gain"), [(False, 0.01), (True, 100)])
def test_what_is_unmeasured_or_predicted_to_lose_is_left_alone(monkeypatch, measured, min_gain):
    monkeypatch.setattr(Sources, "has_measured", lambda *_: measured)
    runtime.configure(min_gain=min_gain)
    (function := compiled(Block().bfloat16()))(*inputs(4))
    assert function.graphs == [[]]
    assert len(function.lines) == 3
    assert all("left alone: no measured kernel is predicted to beat" in line for line in function.lines)


def test_it_says_which_norms_would_be_slower_fused(monkeypatch):
    monkeypatch.setattr(Chooser, "fusion_pays", lambda _, *requests: len(requests) == 1)
    (function := compiled(Block().bfloat16()))(*inputs(4))
    gate, *norms = function.lines
    assert gate == "1 gate fused" and len(norms) == 2
    assert all(line.startswith("1 norm left alone: 4x") and "slower fused" in line for line in norms)


def test_the_operators_keep_torchs_rules():
    x, residual = inputs(2, 3)
    weights = [[inputs(n)[0], None, None, None, None] for n in (WIDTH, 64)]
    ours = torch.ops.gemmpick
    for operator, arguments in [
        (ours._gated_linear, (x, x, weights[1], None, "geglu", None, False, False)),
        (
            ours._around_norm,
            (None, None, x, [*weights[0], *weights[1]], residual, x[0, 0], 0.1, ["swiglu"], False),
        ),
    ]:
        checked = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(checked.values()) == {"SUCCESS"}


class Former(CustomGraphPass):
    graphs = 0

    def __call__(self, graph):
        self.graphs += 1

    def uuid(self):
        return "former"


def test_enable_gives_inductor_the_pass_after_the_one_that_is_there(monkeypatch, tmp_path, caplog):
    caplog.set_level("DEBUG", "gemmpick.fusion")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    block, arguments = Block().bfloat16(), inputs(4)
    stock = block(*arguments)
    with config.patch(post_grad_custom_post_pass=(former := Former())):
        with runtime.enable(min_gain=0, wait=True):
            ours = torch.compile(block)(*arguments)
        assert config.post_grad_custom_post_pass is former and former.graphs == 1
    assert "2 norms fused" in caplog.messages
    assert epilogues(runtime.usage()) == FUSED_BLOCK
    assert_as_exact(ours, stock, block, arguments)


@pytest.mark.parametrize("kind", ["qwen2", "gemma"])
def test_inductors_padding_of_m_hides_no_pattern(monkeypatch, tmp_path, kind):
    pytest.importorskip("transformers")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # As on a GPU, it pads, and takes biases out of products.
    monkeypatch.setattr(pad_mm, "check_device", lambda a, _: a.dim() == 2)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    monkeypatch.setattr(post_grad, "is_gpu", lambda _: True)
    model = Decoder(kind).bfloat16()
    with config.patch(force_shape_pad=True), runtime.enable(min_gain=0, wait=True):
        function = torch.compile(model.forward, fullgraph=True)
        ran = check(model, [torch.randint(256, (2, 5))], function)
    assert (ran.get("residual_norm"), sum(ran.values())) == (4, 10)


@pytest.mark.parametrize(
    ("padding", "kept", "is_ours", "stays"),
    [
        ((0, 0, 0, 3), 5, True, False),
        ((0, 0, 0, 3), 5, False, True),
        ((0, 0, 0, 3), 6, True, True),
        ((0, 0, 3, 0), 5, True, True),
    ],
)
def test_padding_goes_only_if_it_changes_nothing_and_our_kernel_runs(
    monkeypatch, padding, kept, is_ours, stays
):
    monkeypatch.setattr(Chooser, "would_run", lambda *_: is_ours)
    operands = [torch.randn(*shape).bfloat16() for shape in ((5, WIDTH), (WIDTH, 64), (64,))]

    def layer(x, b, bias):
        return (F.pad(x, padding, value=2) @ b + bias)[:kept]

    module = make_fx(layer, tracing_mode="fake")(*operands)
    fuse(module.graph)
    module.recompile()
    assert ("constant_pad_nd" in module.code) == stays
    torch.testing.assert_close(module(*operands), layer(*operands), rtol=0.02, atol=0.1)


def test_every_thread_has_the_pass_and_its_uuid_follows_the_settings():
    def in_a_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: config.post_grad_custom_post_pass).result()

    with runtime.enable():
        ours = in_a_thread()
        assert isinstance(ours, CustomGraphPass) and (uuid := ours.uuid()) == ours.uuid()
        runtime.configure(min_gain=dispatch.chooser.settings.min_gain + 1)
        assert ours.uuid() != uuid
    assert config.post_grad_custom_post_pass is None and in_a_thread() is None


def test_inductor_keeps_its_cache_keys_until_a_fused_kernel_may_run(monkeypatch):
    monkeypatch.setattr(Sources, "has_measured", lambda *_: False)
    with runtime.enable(min_gain=1):
        assert config.post_grad_custom_post_pass is None
        for _ in range(2):
            runtime.configure(min_gain=0)
            assert isinstance(config.post_grad_custom_post_pass, CustomGraphPass)
    assert config.post_grad_custom_post_pass is None


def test_enable_waits_for_the_program_to_import_inductor():
    program = """if True:
        import sys
        from gemmpick import runtime
        runtime.devices.is_supported, runtime.devices.DISPATCH_KEY = lambda: True, "CPU"
        finders = list(sys.meta_path)
        with runtime.enable(build=False, min_gain=0):
            assert "torch._inductor" not in sys.modules and "torch._dynamo" not in sys.modules
        assert sys.meta_path == finders
        runtime.enable(min_gain=0)
        from torch._inductor import config
        print(type(config.post_grad_custom_post_pass).__name__)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "FusionPass\n"
