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
  - Start:
      - tutorial.md
      - Concepts and glossary: concepts.md
      - depth.md
  - Build:
      - coding-agent.md
      - data-chat.md
      - evaluation.md
  - Use a sandbox:
      - running.md
      - interpreters.md
      - files.md
      - limits.md
      - network.md
      - images.md
      - snapshots.md
      - scaling.md
      - debugging.md
      - gpus.md
  - Replace Docker:
      - building.md
      - compose.md
      - inspect.md
      - harbor.md
  - Make it last:
      - service.md
      - serving.md
      - e2b.md
      - kubernetes.md
  - Plug it in:
      - cli.md
      - notebooks.md
      - Agent frameworks:
          - frameworks.md
          - pydantic-ai.md
          - deepagents.md
          - openai-agents.md
          - smolagents.md
          - swe-rex.md
          - google-adk.md
          - autogen.md
      - mcp.md
  - Judge it:
      - threats.md
      - guarantees.md
      - checking.md
      - reliability.md
      - performance.md
      - audit.md
  - Look up:
      - troubleshooting.md
      - reference.md
      - policy.md
      - results.md
      - backends.md
      - firecracker.md
      - seccomp.md
      - mac.md
  - Change it:
      - contributing.md
      - architecture.md
      - writing-a-backend.md
      - lab.md
      - security.md
