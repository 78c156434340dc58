# What `mpdl train` without a preset starts from on a GPU or TPU: shakespeare_chat's recipe, with more text.
model:
  base: HuggingFaceTB/SmolLM2-360M-Instruct
  adapter_rank: 16
  keep_base: true
  system_prompt: Reply briefly.
data:
  dialogue: sample
  max_tokens: 44
  clearest_pairs: 3000
  validation_size: 100
method:
  freeze_steps: 100
  dual_ramp_steps: 0
  dual_weight: 1.0
  pseudo_context_weight: 0.4
  dy_on_pairs: true
  real_replies: true
  reply_pass: {top_k: 10, temperature: 0.5, min_tokens: 1, soft_max_tokens: 10}
training:
  steps: 200
  batch_size: 32
  learning_rate: 2.0e-4
  warmup_steps: 10
  decay_steps: 240
  tag_rate_factor: 50
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.5, min_tokens: 1, no_repeat_ngram: 3}
  rewrite: {beams: 3, min_tokens: 1, no_repeat_ngram: 3}
  strength: 0.8
  rerank_backward: false
  rerank: 8
machine:
  save_every: 50
  save_minutes: 5
  validate_every: 50
