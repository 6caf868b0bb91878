"""The `jaxgd` command."""
