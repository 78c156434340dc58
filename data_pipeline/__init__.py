"""Files -> records -> token arrays -> packed numpy batches. Imports neither JAX nor mpdl_jax."""
