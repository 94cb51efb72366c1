"""4-bit weights, against what each format's own library packed and read back (recorded/make_quantized.py)."""

import io
import random
from dataclasses import replace

import pytest
from helpers import ROOT

from gemmpick import InputError

torch = pytest.importorskip("torch")

from quantized_cases import KINDS, check_product, check_unpacking  # noqa: E402
from runtime_host import emulated_products, emulated_steps, fresh, gpu, problems  # noqa: E402, F401
from torch.nn import functional as F  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmpick import runtime  # noqa: E402
from gemmpick.model.picking.selector import Selector  # noqa: E402
from gemmpick.model.picking.sources import Sources  # noqa: E402
from gemmpick.runtime import unpacking  # noqa: E402
from gemmpick.runtime.packing import stacked, tensors_for  # noqa: E402
from gemmpick.runtime.unpacking import unpack  # noqa: E402

LAYERS = torch.load(ROOT / "tests/recorded/quantized.pt")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def packed(name):
    return runtime.pack_weight(LAYERS[name][1], LAYERS[name][0])


def unpacked(weight, dtype):
    identity = torch.eye(weight.shape[1], dtype=dtype, device=weight.codes.device)
    return runtime.quantized_linear(identity, weight).T


@each_device
@pytest.mark.parametrize("name", LAYERS)
def test_the_weight_is_what_its_own_library_reads(name, device):
    weight, expected = packed(name).to(device), LAYERS[name][2]
    assert weight.shape == expected.shape
    assert torch.equal(unpacked(weight, expected.dtype).cpu(), expected)


def test_fp16_scales_serve_bf16_activations_too():
    name = "gptq, by row"
    scales = LAYERS[name][1]["scales"].T.float()
    exact = (LAYERS[name][2] / scales).round() * scales.bfloat16()
    assert torch.equal(unpacked(packed(name), torch.bfloat16), exact.bfloat16())


def test_every_mxfp4_code_under_every_scale_that_is_taken():
    exponents = torch.arange(2, 127 + 27)
    blocks = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2).expand(len(exponents), 1, 16)
    weight = runtime.pack_weight({"blocks": blocks.byte(), "scales": exponents.byte()[:, None]}, "mxfp4")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    expected = torch.cat([values, -values] * 2) * 2 ** (exponents[:, None] - 127).double()
    assert torch.equal(unpacked(weight, torch.bfloat16).double(), expected)


def test_packing_keeps_four_bits_a_value_and_nothing_needless():
    weight = packed("gptq, symmetric")
    assert weight.codes.nbytes == 8 * 256 // 2
    assert weight.zeros is None and weight.order is None


def stack_of(weight, dtype):
    return unpack(*tensors_for(torch.ones(1, dtype=dtype), weight), dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_joined_and_stacked(name):
    own_format, tensors, dense = LAYERS[name]
    doubled = {key: each * 2 if each.is_floating_point() else each for key, each in tensors.items()}
    if own_format == "mxfp4":
        doubled["scales"] = tensors["scales"] + 1
    parts = {"0.gate.": tensors, "0.up.": doubled, "1.gate.": doubled, "1.up.": tensors}
    checkpoint = {prefix + key: each for prefix, part in parts.items() for key, each in part.items()}
    weight = runtime.pack_weight(checkpoint, own_format, ["{}.gate.", "{}.up."], experts=2)
    expected = torch.stack([torch.cat([dense, 2 * dense]), torch.cat([2 * dense, dense])])
    assert weight.shape == expected.shape
    torch.testing.assert_close(stack_of(weight, dense.dtype), expected, rtol=0, atol=1e-7)
    weight = runtime.pack_weight(
        {key: torch.stack([tensors[key], doubled[key]]) for key in tensors}, own_format
    )
    torch.testing.assert_close(stack_of(weight, dense.dtype).flatten(0, 1), expected[0], rtol=0, atol=1e-7)


def test_gpt_osss_alternating_rows_become_a_gate_and_an_up_layer():
    _, tensors, dense = LAYERS["mxfp4"]
    checkpoint = {f"gate_up_proj_{name}": torch.stack([each, each.flip(0)]) for name, each in tensors.items()}
    checkpoint["gate_up_proj_bias"] = bias = torch.randn(2, 6)
    weight = runtime.pack_weight(checkpoint, "mxfp4", "gate_up_proj_", interleaved=True)
    rows = [0, 2, 4, 1, 3, 5]
    assert torch.equal(stack_of(weight, dense.dtype), torch.stack([dense[rows], dense.flip(0)[rows]]))
    assert torch.equal(weight.bias, bias[:, rows])


def test_one_group_may_have_any_size():
    own_format, tensors, dense = LAYERS["gptq, by row"]
    shorter = tensors | {"qweight": tensors["qweight"][:5], "g_idx": torch.zeros(40).int()}
    assert torch.equal(unpacked(runtime.pack_weight(shorter, own_format), dense.dtype), dense[:, :40])


def test_a_prefix_finds_a_layer_in_a_checkpoint():
    _, tensors, expected = LAYERS["mxfp4"]
    checkpoint = {f"mlp.up_{name}": each for name, each in tensors.items()}
    checkpoint |= {"mlp.up_bias": torch.ones(6), "mlp.down_blocks": torch.ones(1)}
    assert torch.equal(
        unpacked(runtime.pack_weight(checkpoint, "MXFP4", "mlp.up_"), torch.bfloat16), expected
    )


@each_device
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["gptq, desc_act", "mxfp4"])
def test_results_and_gradients_are_those_of_the_unpacked_layer(name, compiled, device):
    torch.manual_seed(0)
    weight, dense = packed(name).to(device), LAYERS[name][2].to(device)
    layer = runtime.quantized_linear
    if compiled:
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (2, 5), (3,), ():
        x = torch.randn(*rows, dense.shape[1]).to(dense).requires_grad_()
        bias = torch.randn(len(dense)).to(dense).requires_grad_()
        ours, theirs = layer(x, weight, bias), torch.nn.functional.linear(x, dense, bias)
        grad = torch.randn_like(theirs)
        results = ((y, *torch.autograd.grad(y, (x, bias), grad)) for y in (ours, theirs))
        torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_function_transforms_see_the_layer(compiled):
    weight, dense, x = packed("awq"), LAYERS["awq"][2], torch.ones(3, 256).half()

    def derivatives(layer):
        return torch.func.jvp(layer, (x,), (x,))[1], torch.func.grad(lambda x: layer(x).sum())(x)

    ours = torch.compile(derivatives, backend="aot_eager") if compiled else derivatives
    expected = derivatives(lambda x: x @ dense.T)
    torch.testing.assert_close(ours(lambda x: runtime.quantized_linear(x, weight)), expected)


def test_a_gate_has_gradients():
    weight, dense, x = packed("awq"), LAYERS["awq"][2], torch.randn(3, 256).half().requires_grad_()
    gate, up = (x @ dense.T).chunk(2, -1)
    ours, theirs = runtime.quantized_linear(x, weight, activation="swiglu"), F.silu(gate) * up
    results = ((y, *torch.autograd.grad(y.sum(), x)) for y in (ours, theirs))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_our_kernels_multiply_every_kind(kind, emulated_products):
    check_product(kind, "cpu", m=5, n=48, k=256)
    assert runtime.counts() == (1, {})


@pytest.mark.parametrize("kind", KINDS)
def test_our_kernel_unpacks_every_kind_to_the_same_bits(kind, emulated_steps, monkeypatch):
    monkeypatch.setattr(unpacking, "_by_torch", None)
    check_unpacking(kind, "cpu", experts=3, n=24, k=384)


@pytest.mark.parametrize(("n", "k", "launched"), [(20, 128, 0), (32, 40, 1)])
def test_odd_sizes_are_right(n, k, launched, gpu):
    check_product("one group", "cpu", m=3, n=n, k=k)
    assert sum(each.b_dtype == "int4" for each in problems()) == launched


def test_an_unmeasured_4_bit_kernel_does_not_run(emulated_steps, monkeypatch):
    monkeypatch.setattr(Sources, "has_measured", lambda _, family, backend: not family.unpacks_b)
    monkeypatch.setattr(unpacking, "launch_step", None)
    runtime.configure()
    check_product("zero points", "cpu", m=3, n=32, k=128)
    assert runtime.counts().fallbacks["the model has not measured this kind of product"] == 1


@pytest.mark.parametrize(("slowdown", "formats"), [(100, {"int4", None}), (0.01, {"int4"})])
def test_many_rows_are_unpacked_first_if_that_is_predicted_to_win(slowdown, formats, gpu, monkeypatch):
    def select(selector, request, real=Selector.select):
        selection = real(selector, request)
        us = selection.best.predicted_us * (slowdown if request.problem.b_dtype else 1)
        return replace(selection, best=replace(selection.best, predicted_us=us))

    monkeypatch.setattr(Sources, "has_measured", lambda *_: True)
    monkeypatch.setattr(Selector, "select", select)
    runtime.configure(min_gain=1e-6)
    for m in 8, 200:
        check_product("zero points", "cpu", m=m, n=32, k=128)
    assert {each.b_dtype for each in problems()} == formats


def test_its_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        runtime.quantized_linear(torch.ones(3, 256).half(), packed("awq"))
    assert counter.get_total_flops() == 2 * 3 * 32 * 256


def test_lora_trains_under_autocast_and_keeps_only_the_packed_weight():
    torch.manual_seed(0)
    weight, x, target = packed("awq"), torch.randn(64, 256), torch.randn(64, 32)
    adapter = torch.nn.Sequential(torch.nn.Linear(256, 32), torch.nn.Linear(32, 256))
    optimizer, losses, saved = torch.optim.Adam(adapter.parameters(), 0.003), [], []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            adapted = x + adapter(x)
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
                y = runtime.quantized_linear(adapted, weight, torch.zeros(32))
        losses.append((y - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert y.dtype == torch.bfloat16 and losses[-1] < losses[0] / 4
    assert {each.data_ptr() for each in saved} == {
        t.data_ptr() for t in (weight.codes, weight.scales[0], weight.zeros)
    }


def test_the_operator_keeps_torchs_rules():
    weight = packed("gptq, desc_act")
    x, bias = (torch.randn(*shape).half().requires_grad_() for shape in ((3, 256), (8,)))
    operands = x, weight.codes, weight.scales[1], weight.zeros, bias, "", False
    assert set(torch.library.opcheck(torch.ops.gemmpick._quantized_linear, operands).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_replays():
    weight, x = packed("gptq, desc_act").to("cuda"), torch.zeros(16, 256, dtype=torch.half, device="cuda")
    runtime.quantized_linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = runtime.quantized_linear(x, weight)
    x.normal_()
    graph.replay()
    assert torch.equal(y, runtime.quantized_linear(x, weight))


@pytest.mark.parametrize(
    ("name", "as_format", "changes", "message"),
    [
        ("awq", "gptq", {}, r"^scales: must be \[G, 4\] for 4-bit gptq"),
        ("gptq, symmetric", "awq", {}, r"^scales: must be \[G, 64\] for 4-bit awq"),
        ("awq", "bitsandbytes", {}, "^format: must be one of gptq, gptq_v2, awq, compressed-tensors, mxfp4"),
        ("awq", "nvfp4-pack-quantized", {}, "^format: NVFP4"),
        ("compressed-tensors, by row", None, {"weight_global_scale": torch.ones(1)}, "^format: NVFP4"),
        ("compressed-tensors, by row", None, {"weight_shape": torch.tensor([8, 128])}, "^weight_shape: "),
        ("awq", None, {"qzeros": None}, "^qzeros: must be given"),
        ("awq", None, {"scales": torch.ones(16, 32)}, "^scales: has 16 groups for K = 256"),
        ("awq", None, {"input_scale": torch.ones(1)}, "^input_scale: belongs to no known variant of awq"),
        ("awq", None, {"scales": torch.ones(2, 32, device="meta")}, "^tensors: must all be on one device"),
        ("gptq, symmetric", None, {"qzeros": torch.ones(2, 2).int()}, r"^qzeros: must be \[2, 1\] for 4-bit"),
        ("gptq, symmetric", None, {"g_idx": torch.zeros(256).int()}, "^g_idx: must put 128 inputs in each"),
        ("mxfp4", None, {"scales": torch.ones(6, 3)}, "^scales: must be torch.uint8"),
        ("mxfp4", None, {"blocks": torch.ones(6, 48).byte()}, r"^blocks: must be \[N, K / 32, 16\]"),
        ("mxfp4", None, {"blocks": torch.ones(2, 6, 3, 16).byte()}, "^scales: must start with a side for 2 "),
        ("mxfp4", None, {"scales": torch.full((6, 3), 154).byte()}, r"^tensors: must have no scale above 2"),
        ("awq", None, {"scales": torch.full((2, 32), -1e8)}, r"^tensors: must have no scale above 2\^26"),
        ("mxfp4", None, {"bias": torch.ones(5)}, r"^bias: must be \[6\]"),
    ],
)
def test_a_wrong_layer_is_refused_by_name(name, as_format, changes, message):
    own_format, tensors, _ = LAYERS[name]
    with pytest.raises(InputError, match=message):
        runtime.pack_weight(tensors | changes, as_format or own_format)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": []}, "^prefix: must be a string"),
        ({"prefix": ["a.", "b."]}, "^prefix: joins only layers with the same inputs"),
        ({"prefix": "a.", "experts": 2}, "^experts: must be given if"),
        ({"prefix": "{}."}, "^experts: must be given if"),
        ({"prefix": "{}.", "experts": 3}, "^2.qweight: must be given"),
        ({"prefix": "{}.", "experts": 2}, "^tensors: must have the same sizes"),
        ({"prefix": "a.", "dtype": torch.float32}, "^dtype: must be"),
    ],
)
def test_a_wrong_join_or_stack_is_refused_by_name(options, message):
    layers = dict.fromkeys("a0", "awq") | dict.fromkeys("b1", "awq, groups of 32")
    tensors = {f"{at}.{key}": each for at, name in layers.items() for key, each in LAYERS[name][1].items()}
    with pytest.raises(InputError, match=message):
        runtime.pack_weight(tensors, "awq", **options)


def test_no_damaged_layer_gives_another_error():
    draw, refused = random.Random(0), 0
    damages = [
        lambda t: t[:0], lambda t: t[1:], lambda t: t[..., 1:], lambda t: t[None], lambda t: t.flatten()[0],
        lambda t: t.transpose(0, -1), lambda t: t.double(), lambda t: torch.cat([t, t]), lambda t: t + 1,
    ]  # fmt: skip
    for _ in range(600):
        own_format, tensors, _ = LAYERS[draw.choice(list(LAYERS))]
        name = draw.choice(list(tensors))
        try:
            weight = runtime.pack_weight(tensors | {name: draw.choice(damages)(tensors[name])}, own_format)
        except InputError:
            refused += 1
        else:
            assert unpacked(weight, torch.half).shape == weight.shape
    assert 300 < refused < 600


def test_a_wrong_call_is_refused_by_name():
    weight, x = packed("awq"), torch.ones(2, 256).half()
    only_fp16 = runtime.pack_weight(LAYERS["awq"][1], "awq", dtype=torch.half)
    with pytest.raises(InputError, match=r"^activation: must be swiglu, geglu or None"):
        runtime.quantized_linear(x, weight, activation="relu")
    for arguments, message in [
        ((x.float(), weight), "^x: must be torch.bfloat16 or torch.float16"),
        ((x[:, 1:], weight), "^x: must end in the weight's 256 inputs"),
        ((x, weight, torch.ones(31).half()), r"^bias: must be \[32\]"),
        ((x.bfloat16(), only_fp16), "^weight: was packed for torch.float16"),
        ((x, stacked([weight] * 2)), "^weight: is a stack"),
        ((x, weight.codes), "^weight: must come from pack_weight"),
        ((x, weight.to("meta")), "^weight: is on meta"),
        ((x, replace(weight, layout=1)), "^weight: has layout 1"),
    ]:
        with pytest.raises(InputError, match=message):
            runtime.quantized_linear(*arguments)


def test_a_saved_weight_loads():
    torch.save(packed("gptq, desc_act"), file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([runtime.PackedWeight]):
        assert torch.equal(unpacked(torch.load(file), torch.half), LAYERS["gptq, desc_act"][2])
