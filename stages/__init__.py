"""The stages. The config names each by `_target_`."""
