"""Backbones, adapters, towers and discriminators, and reading pretrained weights."""
