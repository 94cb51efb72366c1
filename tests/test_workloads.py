import json
import tracemalloc

import pytest
from helpers import gemmpick_command

from gemmpick.gemm.errors import GemmpickError
from gemmpick.gemm.problem import make_problem as problem
from gemmpick.planning.workloads.entries import Given
from gemmpick.planning.workloads.reading import read_workload

LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
LLAMA |= {"num_key_value_heads": 2, "head_dim": 128, "vocab_size": 50257, "num_hidden_layers": 3}
LAYER = problem(48, 6144, 2048)


def trace(a, b, d, compute="", beta=0, address=1):
    matrices = " ".join(
        f"{name}=0X{address:X} {name}desc=[type=R_16BF rows={rows} cols={columns} ld={rows}]"
        for name, (rows, columns) in zip("ABCD", (a, b, d, d), strict=True)
    )
    head = "[2026-01-05 10:00:00][cublasLt][77][Trace][cublasLtTSTMatmul]"
    return f"{head} {matrices} computeDesc=[computeType=COMPUTE_32F {compute}] beta={beta} stream=0X0\n"


@pytest.fixture
def read(tmp_path):
    def read_text(content, **given):
        (tmp_path / "file").write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return dict(read_workload(tmp_path / "file", Given(**given)).calls)

    return read_text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "Validator,PT_VERSION,2\nGemmTunableOp_BFloat16_TN,tn_6144_48_2048_ld_2048_2048_6144,Default,0.1",
            LAYER,
        ),
        (
            "GemmTunableOp_Half_NN,nn_768_96_320_ld_776_328_768",
            problem(96, 768, 320, layout="TT", dtype="fp16", lda=328, ldb=776),
        ),
        ("GemmAndBiasTunableOp_BFloat16_TT,tt_8_16_24", problem(16, 8, 24, layout="NN", epilogue="bias")),
        (
            "GemmStridedBatchedTunableOp_float_NT,nt_8_16_24_B_3",
            problem(16, 8, 24, layout="NT", dtype="fp32", batch=3),
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_64_16_32_ld_32_32_64_rw_1_bias_None",
            problem(16, 64, 32, dtype="e4m3", scaling="row"),
        ),
        ("[step 1] loss\n" + trace((2048, 6144), (2048, 48), (6144, 48), "transa=OP_T"), LAYER),
        (
            trace((8, 24), (24, 16), (8, 16), "epilogue=EPILOGUE_GELU_BIAS"),
            problem(16, 8, 24, layout="TT", epilogue="bias_gelu"),
        ),
        (
            trace((8, 24), (16, 24), (8, 16), "transb=OP_T", beta=1),
            problem(16, 8, 24, layout="NT", epilogue="residual"),
        ),
        ([{"m": 6144, "n": 48, "k": 2048, "layout": "tnn", "dtype_a": "bf16"}], LAYER),
        ([{"m": 48, "n": 6144, "k": 2048, "layout": "tnt", "dtype_a": "bf16"}], LAYER),
        (
            [{"m": 8, "n": 16, "k": 24, "layout": "nnn", "dtype_a": "f16"}],
            problem(16, 8, 24, layout="TT", dtype="fp16"),
        ),
        ("m,n,k,a_t,b_t\n8,16,24,0,1", problem(16, 8, 24, layout="NT")),
        ("m,n,k,a_t,b_t\n8,16,24,TRUE,TRUE", problem(16, 8, 24, layout="NN")),
        ("Our shapes\n\nk;N;m\n2048;6144;48\n;;\nTotal;;1", LAYER),
        ('{"M": 48, "N": 6144, "K": 2048}\n\n', LAYER),
    ],
)
def test_each_format_reads_in_our_convention(read, content, expected):
    assert read(content) == {expected: 1}


def test_a_configuration_is_fused_and_sharded(read):
    layers = {(768, 2048): 3, (2048, 512): 3, (2816, 2048): 3, (2048, 1408): 3, (12576, 2048): 1}
    assert read(LLAMA, tokens=(5,), tp=4) == {problem(5, n, k): count for (n, k), count in layers.items()}
    gradients = {problem(5, 2048, 768, layout="TT"), problem(768, 2048, 5, layout="NT")}
    assert gradients < set(
        read({"model_type": "llava", "text_config": LLAMA}, tokens=(5,), tp=4, training=True)
    )
    gpt2 = {
        "model_type": "gpt2",
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 2,
        "n_inner": None,
        "vocab_size": 50257,
    }
    assert {problem(1, 3072, 768, layout="TT"), problem(1, 50304, 768)} < set(read(gpt2))
    assert "grouped GEMMs" in next(iter(read(LLAMA | {"model_type": "mixtral"})))
    for change, tp, message in [({"model_type": "mamba"}, 1, "mamba"), ({}, 3, "3 does not divide")]:
        with pytest.raises(GemmpickError, match=message):
            read(LLAMA | change, tp=tp)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_onnx_model(tmp_path):
    pytest.importorskip("onnx")
    torch = pytest.importorskip("torch")
    layers = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Flatten(), torch.nn.Linear(120, 8))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(layers, torch.zeros(2, 5, 16), tmp_path / "m.onnx", dynamo=False, **axes)
    assert list(read_workload(tmp_path / "m.onnx", Given(dims={"batch": 7})).calls) == [
        problem(35, 24, 16, layout="TT", dtype="fp32"),
        problem(7, 8, 120, dtype="fp32", epilogue="bias"),
    ]
    with pytest.raises(GemmpickError, match="needs a size for batch"):
        read_workload(tmp_path / "m.onnx", Given())


def test_a_long_log_is_streamed_and_counted(tmp_path):
    with (tmp_path / "log").open("w") as log:
        log.writelines(
            trace((2048, 6144), (2048, 48), (6144, 48), "transa=OP_T", address=i) for i in range(20_000)
        )
        log.write(trace((8, 8), (8, 8), (8, 8))[:120])
    tracemalloc.start()
    workload = read_workload(tmp_path / "log", Given())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "log").stat().st_size / 10
    assert list(workload.calls.values()) == [20_000, 1]
    assert list(workload.places.values()) == ["line 1", "line 20001"]


def test_the_command_picks_what_it_can_and_names_the_rest(tmp_path):
    (tmp_path / "a.csv").write_text(
        "M,N,K,count,dtype\n48,6144,2048,5\nx,8,8\n8,8,8,2,fp32\n48,6144,2048\n1,512,512"
    )
    answer = json.loads(gemmpick_command("workload", tmp_path / "a.csv", "--json"))
    first, second = answer["problems"]
    assert first == json.loads(gemmpick_command("select", 48, 6144, 2048, "--json")) | {
        "count": 6,
        "place": "line 2",
    }
    assert [(entry["place"], entry["count"]) for entry in answer["skipped"]] == [("line 3", 1), ("line 4", 2)]
    ours = 6 * first["best"]["predicted_us"] + second["best"]["predicted_us"]
    assert answer["predicted_gain"] == round(
        (6 * first["predicted_cublas_us"] + second["predicted_cublas_us"]) / ours, 3
    )
    assert "skipped line 4 (2 calls in all): 8x8x8 fp32 TN: dtype" in gemmpick_command(
        "workload", tmp_path / "a.csv"
    )


def test_a_plan_takes_the_same_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    options = ["--shapes", "config.json", "--tokens", "1,16", "--tp", 4, "--per-problem", 2]
    assert "on 10 problems" in gemmpick_command("plan", "write", "--tag", "a", *options, cwd=tmp_path)
