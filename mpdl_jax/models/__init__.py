"""GPT-2 towers, tags and discriminators; reading their weights."""
