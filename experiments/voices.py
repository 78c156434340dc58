"""Sets characters against their prompted teachers, by blind labels. docs/results.md has the steps."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

    from experiments.voice_study.counts import count
    from experiments.voice_study.replies import reply
    from experiments.voice_study.table import label, sheet
    from mpdl_jax.entry_point import new_app, run

    app = new_app("Set characters against their prompted teachers, by blind labels.")
    for step in (reply, sheet, label, count):
        app.command()(step)
    run(app, "voices.py")
