# What `mpdl train` without a preset starts from on a CPU: shakespeare_chat's recipe, with fewer steps.
extends: _own_chat
data:
  max_tokens: 31
  clearest_pairs: 1000
  validation_size: 32
method:
  freeze_steps: 26
training:
  steps: 66
  batch_size: 10
  warmup_steps: 5
  decay_steps: 80
generation:
  rerank: 4
evaluation:
  bert: false
machine:
  use_amx: true
  micro_batch_tokens: 672
  validate_every: 33
