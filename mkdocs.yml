site_name: manyheads
site_description: Train the Transformer, from one core to a SLURM cluster
use_directory_urls: false  # so that the built pages open from disk, with no server

theme:
  name: readthedocs
  highlightjs: false  # so that the pages fetch nothing from another site
  navigation_depth: 3

hooks:
  - docs/hooks/reference.py
  - docs/hooks/examples.py

exclude_docs: |
  /hooks/

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorials:
      - tutorials/your-corpus.md
      - tutorials/fine-tuning.md
      - tutorials/language-model.md
      - tutorials/your-layer.md
  - Guides:
      - Data:
          - guides/data.md
          - guides/context.md
          - guides/multilingual.md
          - guides/other-models.md
      - Training:
          - guides/training.md
          - guides/fitted-defaults.md
          - guides/monitoring.md
          - guides/changing-a-run.md
          - guides/optimizers.md
          - guides/losses.md
      - Clusters:
          - guides/slurm.md
          - guides/recovery.md
          - guides/planning.md
          - guides/verifying.md
          - guides/torchrun.md
      - Using a model:
          - guides/translating.md
          - guides/documents.md
          - guides/terms.md
          - guides/alignments.md
          - guides/serving.md
          - guides/scoring.md
          - guides/exporting.md
      - Starting from a trained model:
          - guides/importing.md
          - guides/fine-tuning.md
          - guides/language-models.md
          - guides/preferences.md
          - guides/vocabulary.md
          - guides/pruning.md
      - Other models and tasks:
          - guides/experts.md
          - guides/long-inputs.md
          - guides/tasks.md
          - guides/extending.md
  - Concepts:
      - concepts/parallelism.md
      - concepts/precision.md
      - concepts/batches.md
      - concepts/checkpoints.md
      - concepts/devices.md
      - concepts/pretend-gpu.md
      - concepts/architecture.md
  - Reference:
      - reference/commands.md
      - reference/config.md
      - reference/combinations.md
      - reference/shipped-configs.md
      - reference/cluster-file.md
      - reference/corpora.md
      - reference/python.md
      - reference/run-folder.md
      - reference/logged-values.md
      - reference/faults.md
      - reference/limits.md
      - reference/performance.md
      - reference/glossary.md
