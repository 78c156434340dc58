"""Times mpdl-jax against the same step in PyTorch. docs/speed.md explains the figures."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__, "torch")

    from experiments.speed.command import main

    main()
