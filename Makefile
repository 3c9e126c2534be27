VENV ?= .venv
PYTHON := $(VENV)/bin/python
READY := $(VENV)/.ready
GPU_PYTHON ?= python3
VLLM_VENV ?= .venv-vllm
VLLM_INSTALL := $(VLLM_VENV)/bin/uv pip install --quiet --system-certs --no-deps --python $(VLLM_VENV)

.PHONY: demo test test-vllm test-vllm-quick lint bench gpu-check

demo: $(READY)
	$(VENV)/bin/selfcond generate --model openai-community/gpt2 --concept football -k 0 50 \
		--prompt "Once upon a time" --prompt "The best thing about Saturday is" -n 2 \
		--max-new-tokens 30 --top-k 10 --side-by-side

# One process a core: most of the time goes to Python and compilers, which threads do not speed up.
test: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

# Real vLLM on the CPU, in an environment of its own. selfcond goes in as a wheel, less its optional C++.
test-vllm: $(VLLM_VENV)/.ready
	$(VLLM_INSTALL) --reinstall --config-setting wheel.cmake=false . tests/vllm/on_cpu
	$(VLLM_VENV)/bin/python -m pytest tests/vllm $(ARGS)

test-vllm-quick:
	$(MAKE) test-vllm ARGS='-m "not slow and not pretrained" $(ARGS)'

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(PYTHON) -m mypy

bench: $(READY)
	for name in average_precision find_experts store overhead; do $(PYTHON) -m bench.$$name || exit; done

# Offline and from the source tree: it needs a Python that has the dependencies, and installs nothing.
gpu-check:
	PYTHONPATH=.:kernels HF_HUB_OFFLINE=1 $(GPU_PYTHON) -u -m bench.gpu_check $(ARGS)

# lm-eval is installed first and apart, because one of its dependencies asks for an older chardet than the
# tests need. The last step upgrades chardet; pip warns of the conflict, and lm-eval still works.
$(READY): pyproject.toml CMakeLists.txt $(wildcard kernels/csrc/*)
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet torch==2.13.0 "lm-eval>=0.4.13"
	$(PYTHON) -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

$(VLLM_VENV)/.ready: tests/vllm/requirements.txt
	python3 -m venv --clear $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --no-compile --no-deps torch==2.13.0 uv==0.14.0
	$(VLLM_INSTALL) --requirement $<
	touch $@
