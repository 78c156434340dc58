# What `mpdl train` without a preset starts from on a GPU or TPU, for a base that is no chat model.
method:
  freeze_steps: 500
  dual_ramp_steps: 200
training:
  steps: 2000
  batch_size: 64
  warmup_steps: 200
generation:
  reply: {top_k: 20, temperature: 0.7, min_tokens: 1, no_repeat_ngram: 3}
  rerank: 8
machine:
  save_every: 500
  validate_every: 250
