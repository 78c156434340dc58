# Sized for two cores. Its corpora are model-written, so scores cannot be compared with the paper's.
model:
  base: distilbert/distilgpt2
data:
  dialogue: sample
  transfer: sample
  test: sample
  styles: [informal, formal]
  max_tokens: 23
  validation_size: 100
method:
  freeze_steps: 38
  dual_ramp_steps: 0
  dual_weight: 0.5
  reply_pass: {top_k: 20, temperature: 0.7, min_tokens: 2, no_repeat_ngram: 2}
  rewrite_pass: {min_tokens: 2, no_repeat_ngram: 2}
training:
  steps: 56
  batch_size: 12
  learning_rate: 3.0e-4
  warmup_steps: 5
  decay_steps: 60
  tag_rate_factor: 80
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.75, min_tokens: 3, no_repeat_ngram: 2}
  rewrite: {min_tokens: 2, no_repeat_ngram: 2}
  rerank: 6
evaluation:
  bert: false
  relevance: false
machine:
  validate_every: 28
