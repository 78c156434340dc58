# What `mpdl train` without a preset starts from on a CPU.
model:
  base: distilbert/distilgpt2
data:
  max_tokens: 31
  validation_size: 100
method:
  freeze_steps: 80
  dual_ramp_steps: 0
  dual_weight: 1.0
training:
  steps: 160
  batch_size: 16
  learning_rate: 3.0e-4
  warmup_steps: 10
  decay_steps: 170
  tag_rate_factor: 30
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.7, min_tokens: 3, no_repeat_ngram: 2}
evaluation:
  bert: false
machine:
  save_every: 80
  validate_every: 40
