"""Trains the paper's variants and baselines, and rebuilds its tables. docs/paper.md maps them."""

if __name__ == "__main__":
    from environment import enter

    enter(__file__)

    from experiments.ablation.command import main

    main()
