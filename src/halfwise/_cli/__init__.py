"""The `halfwise` command."""
