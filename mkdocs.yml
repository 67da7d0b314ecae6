site_name: outlast
site_dir: build/manual
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]
markdown_extensions:
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as GitHub's
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorials: [tutorial-pytest.md, tutorial-campaign.md]
  - How to, with pytest: [affected.md, gpus.md, ranks.md, leaks.md, flaky.md, ci.md, shards.md, machines.md, migrating.md]
  - How to, with campaigns: [comparing.md, soak.md, frameworks.md, slurm.md, sites.md, ssh.md, reframe.md]
  - Reference:
      - pytest.md
      - workers.md
      - sessions.md
      - history.md
      - limits.md
      - compatibility.md
      - commands.md
      - campaigns.md
      - campaign-file.md
      - reports.md
      - troubleshooting.md
      - glossary.md
  - Explanation: [architecture.md, benchmarks.md]
