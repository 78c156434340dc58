"""GPT-2 towers, tags and discriminators; reading and exporting their weights."""
