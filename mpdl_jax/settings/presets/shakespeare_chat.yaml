# Shakespeare on a chat base with adapters, sized for two cores. docs/results.md has its scores.
model:
  base: HuggingFaceTB/SmolLM2-360M-Instruct
  adapter_rank: 16
  keep_base: true
  system_prompt: Reply briefly.
data:
  dialogue: sample
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
  max_tokens: 31
  clearest_pairs: 1000
  validation_size: 32
method:
  freeze_steps: 40
  dual_ramp_steps: 0
  dual_weight: 1.0
  pseudo_context_weight: 0.4
  dy_on_pairs: true
  real_replies: true
  reply_pass: {top_k: 10, temperature: 0.5, min_tokens: 1, soft_max_tokens: 10}
training:
  steps: 92
  batch_size: 10
  learning_rate: 2.0e-4
  warmup_steps: 5
  decay_steps: 110
  tag_rate_factor: 50
  label_smoothing: 0.0
generation:
  reply: {top_k: 20, temperature: 0.5, min_tokens: 1, no_repeat_ngram: 3}
  rewrite: {beams: 3, min_tokens: 1, no_repeat_ngram: 3}
  strength: 0.8
  rerank_backward: false
  rerank: 4
  # Only for the baseline of `ablate.py --prompted`. The examples are model-written.
  prompt_s0:
    - You are chatting with a friend. Reply in one short sentence.
    - My car broke down this morning.
    - Oh no, I'm sorry your car let you down.
    - What should I read next?
    - Read a comedy, it will cheer you up.
    - Can you help me paint the fence?
    - Yes, I'd be glad to help you paint it.
    - I have a new job!
    - Well done, you've earned it.
    - Where has your brother gone?
    - He's gone to the market, and will be back soon.
  prompt_s1:
    - You are a character in a play by Shakespeare. Reply in one short sentence of Shakespeare's English.
    - My car broke down this morning.
    - Alas, I am sorry thy carriage hath failed thee.
    - What should I read next?
    - Prithee, read a comedy, for 'twill gladden thy heart.
    - Can you help me paint the fence?
    - Ay, I will help thee paint it with all my heart.
    - I have a new job!
    - Well done, good friend, thou hast earned thy joy.
    - Where has your brother gone?
    - He is gone to the market, my lord, and will return anon.
evaluation:
  bert_epochs: 1
  bert_max_sentences: 8000
machine:
  save_every: 50
  save_minutes: 5
  validate_every: 46
