# docs/microcontrollers.md explains the keys. All but the last are options of the `vela` command.
_target_: pipeline.targets.ethos_u.EthosU
accelerator: ethos-u55-128
system_config: null
memory_mode: Shared_Sram
config: null
optimise: Performance
arena_cache_size: null
allow_cpu: false
