"""The compile pass and 4-bit layers on a GPU. `min_gain=0` runs them whether or not they are measured."""

import pytest

torch = pytest.importorskip("torch")

from fusion_cases import GATES, NORMS, SPLITS, Block, Decoder, assert_as_exact, epilogues, inputs  # noqa: E402
from quantized_cases import KINDS, check_product, check_unpacking  # noqa: E402

from gemmpick import runtime  # noqa: E402
from gemmpick.runtime import unpacking  # noqa: E402

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def forced():
    torch.manual_seed(0)
    torch._dynamo.reset()
    runtime.reset_counts()
    with runtime.enable(min_gain=0, wait=True, backends=["cuda"]), torch.no_grad():
        yield


def check(model, function, arguments):
    """What ran fused. It must give the same bits each time."""
    stock = model(*arguments)
    runtime.reset_counts()
    first = [each.clone() for each in function(*arguments)]
    ran = epilogues(runtime.usage())
    assert_as_exact(first, stock, model, arguments)
    for _ in range(4):
        assert all(map(torch.equal, function(*arguments), first))
    return ran


@pytest.mark.parametrize(
    ("norm", "gate", "split", "bias", "mode"),
    [
        ("llama", "silu", None, False, "reduce-overhead"),
        ("gemma", "gelu", None, True, None),
        ("torch", "silu", "chunk", True, None),
        ("no weight", "silu", "slices", False, None),
    ],
)
def test_a_block_is_fused_for_any_rows(norm, gate, split, bias, mode):
    block = Block(NORMS[norm], GATES[gate], SPLITS.get(split), bias).to(DEVICE, torch.bfloat16)
    function = torch.compile(block, fullgraph=True, mode=mode)
    for rows in 1, 19, 300:
        ran = check(block, function, inputs(rows, device=DEVICE))
        assert ran["residual_norm"] == 2 and sum(ran.values()) == 6


@pytest.mark.parametrize("kind", ["qwen2", "gemma"])
def test_transformers_models_are_fused(kind):
    pytest.importorskip("transformers")
    model = Decoder(kind).to(DEVICE, torch.bfloat16)
    ran = check(model, torch.compile(model, fullgraph=True), [torch.randint(256, (2, 5), device=DEVICE)])
    assert (ran["residual_norm"], sum(ran.values())) == (4, 10), "\n".join(map(str, runtime.usage()))


def test_fp8_is_gated():
    a, b = (torch.randn(rows, 256, device=DEVICE).to(torch.float8_e4m3fn) for rows in (16, 512))
    scales = torch.rand(16, 1, device=DEVICE), torch.rand(1, 512, device=DEVICE) / 4

    def layer(a, b):
        return GATES["silu"](*torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16).chunk(2, -1))

    stock, ours = layer(a, b).float(), torch.compile(layer)(a, b).float()
    assert (ours - stock).norm() <= 0.01 * stock.norm()
    assert epilogues(runtime.usage()) == {"swiglu": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_4_bit_layers_are_right(kind):
    for m in 1, 37, 700:
        check_product(kind, DEVICE, m, n=2112, k=1152)
    assert sum(row.calls for row in runtime.usage() if row.kernel and row.problem.b_dtype) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_our_kernel_unpacks_to_the_same_bits(kind, monkeypatch):
    monkeypatch.setattr(unpacking, "_by_torch", None)
    check_unpacking(kind, DEVICE, experts=3, n=1000, k=1152)
