project:
  output-dir: _docs

website:
  title: "captionkit"
  site-url: "/"
  description: "Image captions in somebody's voice: models, baselines and experiments"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
