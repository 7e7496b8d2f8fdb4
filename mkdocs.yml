site_name: isolate
site_description: Run untrusted code from Python
site_dir: build/site
use_directory_urls: false  # so that the site also works from a folder
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false  # no outside fetch
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - coding-agent.md
      - data-chat.md
      - evaluation.md
      - depth.md
      - running.md
      - interpreters.md
      - files.md
      - limits.md
      - network.md
      - images.md
      - building.md
      - compose.md
      - snapshots.md
      - scaling.md
      - service.md
      - serving.md
      - e2b.md
      - kubernetes.md
      - debugging.md
      - gpus.md
      - cli.md
      - notebooks.md
      - Agent frameworks:
          - frameworks.md
          - inspect.md
          - harbor.md
          - pydantic-ai.md
          - deepagents.md
          - openai-agents.md
          - smolagents.md
          - swe-rex.md
          - google-adk.md
          - autogen.md
          - mcp.md
      - checking.md
      - audit.md
      - troubleshooting.md
  - Concepts:
      - Concepts and glossary: concepts.md
      - threats.md
      - guarantees.md
      - performance.md
      - reliability.md
  - Reference:
      - reference.md
      - policy.md
      - results.md
      - backends.md
      - firecracker.md
      - seccomp.md
      - mac.md
  - Contributors:
      - contributing.md
      - architecture.md
      - writing-a-backend.md
      - lab.md
      - security.md
