"""The public pipelines, one for each command."""
