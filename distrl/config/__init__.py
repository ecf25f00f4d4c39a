"""The typed settings, and reading them from YAML files and KEY=VALUE overrides."""
