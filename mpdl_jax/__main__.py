from mpdl_jax.cli import main

main()
