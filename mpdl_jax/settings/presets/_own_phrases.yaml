# What `mpdl train` without a preset starts from on an accelerator, where the text is rich in set phrases.
extends: _own_chat
data:
  phrase_pairs: true
method:
  rewrite_pass: {top_k: 20, temperature: 0.6}  # Greedy rewriting would add the same set phrase to every reply.
