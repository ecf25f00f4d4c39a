"""The files beside a run's `config.yaml` that belong to its settings."""

SECRETS = "secrets.json"
"""The one file that holds a run's secrets. It has those of its `settings`, and those of the
`source` from which they were read, each by its dotted path."""
SOURCE = "source.json"
"""What the run's config said, as `settings`, and checksums of its `code` and `variables`."""
