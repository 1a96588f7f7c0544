"""The subcommands of `detr2proj`.

Each module defines `add_arguments(parser)` and `run_command(args)`. Slow imports are deferred to `run_command`, so that
--help is fast.
"""
