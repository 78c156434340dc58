# What `mpdl train` without a preset starts from on a CPU: shakespeare_chat's recipe, with fewer steps.
model:
  base: HuggingFaceTB/SmolLM2-360M-Instruct
  adapter_rank: 16
  keep_base: true
  system_prompt: Reply briefly.
data:
  dialogue: sample
  max_tokens: 31
  clearest_pairs: 1000
  validation_size: 32
method:
  freeze_steps: 26
  dual_ramp_steps: 0
  dual_weight: 1.0
  pseudo_context_weight: 0.4
  dy_on_pairs: true
  real_replies: true
  reply_pass: {top_k: 10, temperature: 0.5, min_tokens: 1, soft_max_tokens: 10}
training:
  steps: 66
  batch_size: 10
  learning_rate: 2.0e-4
  warmup_steps: 5
  decay_steps: 80
  tag_rate_factor: 50
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.5, min_tokens: 5, soft_max_tokens: 10, no_repeat_ngram: 3}
  rewrite: {beams: 3, min_tokens: 1, no_repeat_ngram: 3}
  strength: 0.8
  rerank_backward: false
  rerank: 4
evaluation:
  bert: false
machine:
  use_amx: true
  micro_batch_tokens: 672
  save_every: 50
  save_minutes: 5
  validate_every: 33
