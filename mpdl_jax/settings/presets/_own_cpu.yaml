# What `mpdl train` without a preset starts from on a CPU, for a base that is no chat model.
model:
  base: distilbert/distilgpt2
data:
  max_tokens: 31
  validation_size: 100
method:
  freeze_steps: 60
  dual_ramp_steps: 0
  dual_weight: 0.5
training:
  steps: 90
  batch_size: 12
  learning_rate: 3.0e-4
  warmup_steps: 5
  decay_steps: 100
  tag_rate_factor: 80
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.7, min_tokens: 1, no_repeat_ngram: 2}
evaluation:
  bert: false
machine:
  save_every: 60
  validate_every: 30
