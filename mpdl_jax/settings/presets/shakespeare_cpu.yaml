# `shakespeare`, sized for two cores. docs/results.md has its scores.
model:
  base: distilbert/distilgpt2
  dropout: 0.0  # Hardly a row is seen twice.
  attention_dropout: 0.0
data:
  dialogue: chitchat_on_topic
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
  max_tokens: 31
method:
  freeze_steps: 400
  dual_ramp_steps: 0
  dual_weight: 1.0
training:
  steps: 520
  batch_size: 16
  learning_rate: 2.0e-4
  warmup_steps: 20
  decay_steps: 640
  tag_rate_factor: 40
  discriminator_rate: 3.0e-4
  label_smoothing: 0.0
generation:
  reply: {top_k: 40, temperature: 0.9, min_tokens: 7, no_repeat_ngram: 3}
  rewrite: {beams: 3, min_tokens: 1, no_repeat_ngram: 3}
  rerank: 8
evaluation:
  bert_epochs: 1
  bert_max_sentences: 8000
machine:
  save_every: 230
  validate_every: 230
