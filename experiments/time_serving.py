"""Times `mpdl serve` against a plain transformers server and llama.cpp's. docs/speed.md explains the figures."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__, "torch")

    from experiments.speed.serving import main

    main()
