name: toy
seed: 0
model:
  base: base
  init_from: null
  adapter_rank: 0
  keep_base: false
  system_prompt: null
  form: joint
  dropout: 0.1
  attention_dropout: 0.1
data:
  dialogue:
  - dialogue.tsv
  transfer:
  - transfer.tsv
  style_text: []
  test:
  - test.tsv
  speaker: null
  reading:
    dialogue:
      columns: []
      header: null
      layout: null
      prose: null
      markup: null
    transfer:
      columns: []
      header: null
      layout: null
      prose: null
      markup: null
    style_text:
      columns: []
      header: null
      layout: null
      prose: null
      markup: null
    test:
      columns: []
      header: null
      layout: null
      prose: null
      markup: null
  styles:
  - plain
  - fancy
  max_tokens: 9
  private: drop
  version: 2
  history: 0
  validation_size: 500
  dialogue_size: null
  transfer_size: null
  clearest_pairs: null
  phrase_pairs: false
method:
  transfer: paired
  dual: multi_pass
  freeze_steps: 350
  transfer_weight: 0.9
  dual_weight: 0.7
  dual_ramp_steps: 0
  pseudo_context_weight: 1.0
  use_dx: true
  use_dy: true
  discriminator: ffn
  discriminator_pretrain_steps: 0
  denoising_weight: 0.0
  dy_on_pairs: false
  real_replies: false
  reply_pass:
    top_k: 20
    top_p: 1.0
    temperature: 0.8
    beams: 1
    length_penalty: 1.0
    min_tokens: 1
    soft_max_tokens: 0
    no_repeat_ngram: 0
  rewrite_pass:
    top_k: 1
    top_p: 1.0
    temperature: 1.0
    beams: 1
    length_penalty: 1.0
    min_tokens: 1
    soft_max_tokens: 0
    no_repeat_ngram: 3
training:
  steps: 500
  batch_size: 7
  learning_rate: 0.006
  warmup_steps: 50
  decay_steps: null
  tag_rate_factor: 2.0
  adapter_rate_factor: 5.0
  discriminator_rate: 0.0001
  weight_decay: 0.01
  clip_norm: 1.0
  label_smoothing: 0.01
generation:
  reply:
    top_k: 20
    top_p: 1.0
    temperature: 0.8
    beams: 1
    length_penalty: 1.0
    min_tokens: 1
    soft_max_tokens: 0
    no_repeat_ngram: 0
  rewrite:
    top_k: 1
    top_p: 1.0
    temperature: 1.0
    beams: 1
    length_penalty: 1.0
    min_tokens: 1
    soft_max_tokens: 0
    no_repeat_ngram: 3
  max_tokens: 512
  rerank: 1
  rerank_backward: true
  strength: 1.0
  prompted: false
  prompt_s0: []
  prompt_s1: []
evaluation:
  split: test
  max_tokens: null
  max_contexts: null
  max_rewrites: null
  gpt2: distilbert/distilgpt2
  bert: false
  bert_model: google-bert/bert-base-cased
  bert_epochs: 3
  bert_max_sentences: null
  relevance: false
  relevance_model: google-bert/bert-base-uncased
machine:
  data_dir: null
  compute_type: auto
  use_amx: false
  micro_batch_tokens: 64
  rematerialize: false
  shard_state: false
  save_every: 350
  save_minutes: 30.0
  keep_checkpoints: 1
  keep_best: false
  validate_every: 500
