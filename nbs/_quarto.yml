# `make docs` renders from a copy of the top folder, so paths start there.
project:
  type: website
  render: [README.md, CHANGELOG.md, data/README.md, "nbs/**/*.md", "nbs/**/*.ipynb"]
  resources: ["figures/*"]

execute:
  enabled: false

format:
  html:
    from: markdown+gfm_auto_identifiers-implicit_figures-citations
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    tbl-colwidths: false
    html-table-processing: none
    lightbox: true
    css: nbs/site/site.css
    filters: [nbs/site/equations.lua]

website:
  title: captionkit
  page-navigation: true
  sidebar:
    search: true
    collapse-level: 1
    contents:
      - {text: Start, href: README.md}
      - {text: A ten-minute tour, href: nbs/index.ipynb}
      - section: MHTN, step by step
        contents:
          - {text: "The paper, and what we found", href: nbs/docs/mhtn.md}
          - {text: "The data", href: nbs/experiments/01_verify_data.ipynb}
          - {text: "The model", href: nbs/models/personal/mhtn.ipynb}
          - {text: "Training", href: nbs/experiments/02_train.ipynb}
          - {text: "Training on a GPU", href: nbs/experiments/03_train_on_gpu.ipynb}
          - {text: "Ablations", href: nbs/experiments/04_ablate_mhtn.ipynb}
          - {text: "Against its baselines", href: nbs/experiments/05_compare_personal.ipynb}
          - {text: "Captions and attention", href: nbs/experiments/06_inspect_mhtn.ipynb}
      - section: SF-LSTM, step by step
        contents:
          - {text: "The paper, and what we found", href: nbs/docs/sflstm.md}
          - {text: "The model", href: nbs/models/styled/sflstm.ipynb}
          - {text: "Against its baselines", href: nbs/experiments/07_compare_styled.ipynb}
          - {text: "Gates and captions", href: nbs/experiments/08_inspect_sflstm.ipynb}
          - {text: "Sentiment", href: nbs/experiments/09_compare_sentiment.ipynb}
      - section: Beyond the papers
        contents:
          - {text: "Our four models", href: nbs/docs/our-models.md}
          - {text: "Speed", href: nbs/experiments/10_benchmark.ipynb}
          - {text: "Tuning the styled models", href: nbs/experiments/11_tune_styled.ipynb}
          - {text: "Checking the metrics", href: nbs/experiments/12_check_metrics.ipynb}
          - {text: "Truth and voice", href: nbs/experiments/13_truth_and_voice.ipynb}
          - {text: "New users", href: nbs/experiments/14_new_users.ipynb}
          - {text: "Ablating our models", href: nbs/experiments/15_ablate_ours.ipynb}
      - section: Using it
        contents:
          - {text: "Your own photographs", href: nbs/docs/your-photographs.md}
          - {text: "Widgets", href: nbs/try_it.ipynb}
          - {text: "The API and the command", href: nbs/docs/api.md}
          - {text: "In your PyTorch code", href: nbs/nn.ipynb}
          - {text: "Settings", href: nbs/docs/settings.md}
          - {text: "Metrics", href: nbs/docs/metrics.md}
          - {text: "Data sets", href: data/README.md}
          - {text: "Formats", href: nbs/docs/formats.md}
          - {text: "Running and speed", href: nbs/docs/running.md}
      - {text: Reference, href: nbs/reference.ipynb}
      - {text: Upgrading, href: CHANGELOG.md}
      - section: The library
        contents:
          - {section: core, contents: "nbs/core/**"}
          - {section: data, contents: "nbs/data/**"}
          - {section: metrics, contents: "nbs/metrics/**"}
          - {section: engine, contents: "nbs/engine/**"}
          - {section: models, contents: "nbs/models/**"}
          - {section: runs, contents: "nbs/runs/**"}
          - {section: report, contents: "nbs/report/**"}
          - {section: study, contents: "nbs/study/**"}
          - {section: benchmarks, contents: "nbs/benchmarks/**"}
          - {section: cli, contents: "nbs/cli/**"}
