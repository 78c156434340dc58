# `shakespeare`, sized for two hours on two cores.
model:
  base: distilbert/distilgpt2
data:
  dialogue: chitchat
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
  max_tokens: 31
method:
  freeze_steps: 600
  dual_ramp_steps: 20
  dual_weight: 1.0
training:
  steps: 1000
  batch_size: 16
  learning_rate: 2.0e-4
  warmup_steps: 20
  decay_steps: 1000
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.7, min_tokens: 3, no_repeat_ngram: 3}
evaluation:
  bert_epochs: 1
  bert_max_sentences: 8000
machine:
  save_every: 200
  validate_every: 100
