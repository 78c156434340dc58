"""Classifiers of style and of relevance. They only score, and take no part in training or reranking."""
