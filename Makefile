PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Exported, not interpolated, so that the shell never interprets a file name.
export POSTS FEATURES OUT PROFILE
# pip compiles nothing, so Python must keep the bytecode of the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo paper test examples quick gpu docs lab export lint figures study

demo: $(READY)  ## Train on synthetic posts, or on POSTS=posts.csv [FEATURES=features.npz] [OUT=folder]
	$(BIN)/captionkit demo $${POSTS:+"$$POSTS"} $${FEATURES:+--features "$$FEATURES"} $${OUT:+--out "$$OUT"}

# Needs the network and git the first time. Every step resumes, and nothing that is committed changes.
paper: $(READY)  ## Real data, the MHTN paper's Table 1 and Figure 2, and MHTN beside repeat_last [OUT=folder]
	$(BIN)/captionkit fetch fsa div400 photogrammar --out data/raw
	set -e; out=$${OUT:-data/runs/paper}; mkdir -p "$$out"; \
	$(BIN)/papermill nbs/experiments/01_verify_data.ipynb "$$out/01_verify_data.ipynb" -r data data/raw -r figures "$$out"; \
	$(BIN)/captionkit demo data/raw/fsa/posts.csv --out "$$out"; \
	$(BIN)/captionkit compare "$$out/repeat_last" "$$out/mhtn" --posts data/raw/fsa/posts.csv --metrics cider; \
	echo "Table 1: $$out/01_verify_data.ipynb"; \
	echo "Figure 2: $$out/similarity_by_interval.png"

# The tests' models are too small to use a second thread, so two processes are faster.
test quick examples: export OMP_NUM_THREADS = 1
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 lint examples
	$(BIN)/pytest --numprocesses 2 --dist worksteal

examples: $(READY)  ## The library notebooks' own examples
	$(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^[_.]|^experiments$$'

quick: $(READY)  ## Between edits: no types, no notebook examples, and no test that is marked slow
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

# It installs nothing, so PYTHON needs our plain dependencies, pytest and hypothesis.
# vlm's benchmarks need its pretrained model, from the hub or its cache, and are skipped without.
gpu:  ## On a CUDA GPU: the device tests, then the training and decoding benchmarks [OUT=folder]
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no CUDA GPU.")'
	$(PYTHON) -m pytest --quiet tests/test_devices.py
	$(PYTHON) -c 'import sys; from captionkit.cli.program import main; sys.exit(main(sys.argv[1:]))' benchmark \
		mhtn_train mhtn_greedy mhtn_greedy_equal_lengths mhtn_beam mhtn_beam_equal_lengths \
		eicp mhtn_copy sflstm_stage_one sflstm_stage_two vlm_train vlm_suggest \
		--out "$${OUT:-figures}/benchmarks_gpu.csv"

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The pages link to files beside nbs/, so nbdev's copy of it is rendered among copies of those.
docs: $(READY)  ## The manual and the notebooks as a site, in build/site; needs Quarto
	quarto --version
	rm -rf _proc build/pages build/site && mkdir -p build/pages/data
	$(BIN)/nbdev-proc-nbs
	mv _proc build/pages/nbs && mv build/pages/nbs/_quarto.yml build/pages
	$(BIN)/papermill build/pages/nbs/reference.ipynb build/pages/nbs/reference.ipynb
	cp -r README.md CHANGELOG.md figures build/pages && cp data/README.md build/pages/data
	quarto render build/pages && mv build/pages/_site build/site
	$(BIN)/python nbs/site/finish.py build/site
	@echo "To search the site, serve it: python -m http.server --bind 127.0.0.1 --directory build/site"

lab: $(READY)  ## From the top folder, where the manual finds its figures
	$(BIN)/jupyter lab --ServerApp.root_dir="$(CURDIR)" nbs/index.ipynb

export: $(READY)  ## After editing a notebook
	$(BIN)/ruff format
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

figures study: export CAPTIONKIT_WRITE_FIGURES = 1
figures study: export TQDM_DISABLE = 1
figures study: export HF_HUB_DISABLE_PROGRESS_BARS = 1
figures: $(READY)  ## Rerun every experiment in place; needs `captionkit fetch flickr8k`
	for notebook in nbs/experiments/*.ipynb; do \
		$(BIN)/papermill $$notebook $$notebook || exit 1; \
	done
	$(BIN)/nbdev-clean

# By default in place, on our data sets. With any of these variables, everything goes to OUT.
study: $(READY)  ## The MHTN paper's experiments, resumably: [POSTS=posts.csv] [FEATURES=features.npz] [PROFILE=paper] [OUT=folder]
	set -e; out=nbs/experiments; \
	if [ -n "$$POSTS$$FEATURES$$PROFILE$$OUT" ]; then out=$${OUT:-data/runs/study}; mkdir -p "$$out"; set -- -r figures "$$out"; fi; \
	for name in 04_ablate_mhtn 05_compare_personal 06_inspect_mhtn; do \
		$(BIN)/papermill nbs/experiments/$$name.ipynb "$$out/$$name.ipynb" "$$@" \
			$${POSTS:+-r datasets "$$POSTS"} $${FEATURES:+-r features "$$FEATURES"} $${PROFILE:+-r profile "$$PROFILE"}; \
	done
	$(BIN)/nbdev-clean

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@
