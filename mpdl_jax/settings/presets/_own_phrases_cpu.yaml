# _own_phrases on a CPU. Made replies teach the style from the first step, so less time goes to the dual stage.
extends: _own_chat_cpu
data:
  phrase_pairs: true
method:
  rewrite_pass: {top_k: 20, temperature: 0.6}
  freeze_steps: 46
training:
  steps: 56
  batch_size: 8
  learning_rate: 4.0e-4
  decay_steps: 60
machine:
  validate_every: 28
