site_name: jaxfit
site_description: Batched, differentiable model fitting in JAX
strict: true
use_directory_urls: false  # so that the site opens from a folder, with no server
exclude_docs: tools/*.py
not_in_nav: benchmarks/  # its own first page lists them
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the web
  navigation_depth: 3
extra_css: [tools/site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences
  - toc: {permalink: true}

hooks:
  - docs/tools/reference.py
  - docs/tools/notebook_pages.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/docstrings.py]
            docstring_style: null
            filters: ["!^_", "!^is_hidden$", "^__call__$"]
            # From base classes that have no entry of their own.
            inherited_members: [energy, log_prob, predict, responsibilities]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

# The hooks fill in the notebooks and the reference.
nav:
  - index.md
  - contract.md
  - Coming from other libraries: migration.md
  - Solvers:
      - Least squares: least-squares.md
      - sparse.md
      - linear.md
      - selection.md
      - interpolation.md
      - geometry.md
      - ransac.md
      - mixtures.md
      - voting.md
      - variational.md
      - mrf.md
      - segmentation.md
      - appearance.md
  - With any solver:
      - batching.md
      - gpu.md
      - deployment.md
      - plots.md
      - extending.md
  - Notebooks: []
  - API reference:
      - reference.md
  - The project:
      - architecture.md
      - testing.md
      - Benchmarks: benchmarks/README.md
