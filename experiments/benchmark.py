"""Measures speed and memory. It has a part for each, and docs/speed.md explains the figures."""

if __name__ == "__main__":
    import sys

    from environment import enter

    PARTS = ("training", "serving", "commands", "reading", "preparation", "memory")
    if not {*sys.argv[1:2]} & {*PARTS, "-h", "--help"}:
        sys.argv.insert(1, "training")
    enter(__file__, *(["torch"] if sys.argv[1] in PARTS[:3] else []))

    from experiments.speed.commands import time_commands
    from experiments.speed.memory import device_memory
    from experiments.speed.preparation import time_preparation
    from experiments.speed.reading import time_reading
    from experiments.speed.serving import time_serving
    from experiments.speed.training import time_training
    from mpdl_jax.entry_point import new_app, run

    app = new_app("Measure speed and memory. Without the name of a part, it times training.")
    for name, part in zip(
        PARTS, (time_training, time_serving, time_commands, time_reading, time_preparation, device_memory), strict=True
    ):
        app.command(name)(part)  # type: ignore[type-var]
    run(app, "benchmark.py")
