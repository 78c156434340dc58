"""Using a trained run: replies, rewrites, reranking and likelihoods."""
