"""The `gemmpick` command: parsing and printing only. Commands import what they need, to start quickly."""
