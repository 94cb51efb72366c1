PYTHON ?= python3
BIN := .venv/bin
EXPERIMENTS := reference reference_constant_b held_out
DATA := datasets/train $(sort $(wildcard datasets/families/*/train.parquet))
SUITES := datasets/reference/h100_bf16_tn_baselines.csv $(wildcard datasets/suites/*.csv)
BEST_TIMINGS := $(BIN)/gemmpick db export --db datasets --best 5 --out src/autotuner/registry/best_timings.parquet

.PHONY: run test lint model report

run: .venv/installed
	$(BIN)/gemmpick select 4096 4096 4096
	$(BIN)/gemmpick serve --host 127.0.0.1 --port 8000

# The tests start hundreds of processes, each of which would compile torch or pandas anew without bytecode.
test: .venv/installed-test
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing && ln -sfn ../../src build/typing/gemmpick
	MYPYPATH=build/typing $(BIN)/mypy -p gemmpick
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache

# Rebuilds the shipped model, and the best timings that `gemmpick db best` shows, from datasets/.
model: .venv/installed
	$(BIN)/pip install --quiet --editable '.[torch]'
	$(BIN)/gemmpick features $(DATA:%=--db %) $(SUITES:%=--without %) --out runs/features.parquet
	$(BIN)/gemmpick train --features runs/features.parquet --ranker mlp --members 2 --epochs 60 --val-frac 0 --out src/model/h100-sxm.npz
	$(BEST_TIMINGS)

# Rebuilds the published report, and the best timings, from datasets/eval.
report: .venv/installed
	$(BEST_TIMINGS)
	$(BIN)/gemmpick eval report $(EXPERIMENTS:%=--dir datasets/eval/%) --out docs/report.html --plot docs/speedup.png

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test,lint,nvmmh,cuda,triton,tile,slurm,onnx]' 'triton==3.6.*; sys_platform == "linux"'
	touch $@
