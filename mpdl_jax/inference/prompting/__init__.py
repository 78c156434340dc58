"""Asking a chat model that we do not train, in this process or at an address."""
