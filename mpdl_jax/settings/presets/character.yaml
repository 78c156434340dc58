# For your own text. The run and its style are named after that text.
# The sections under `when` apply in order, each if all the facts in its name hold. docs/configuration.md lists them.
when:
  chat_base:
    model:
      base: HuggingFaceTB/SmolLM2-360M-Instruct
      adapter_rank: 16
      keep_base: true
      system_prompt: Reply briefly.
    data: {dialogue: sample, max_tokens: 44, clearest_pairs: 3000, validation_size: 100}
    method:
      freeze_steps: 100
      dual_ramp_steps: 0
      dual_weight: 1.0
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
    machine: {save_every: 50, save_minutes: 5, validate_every: 50}

  chat_base and cpu:
    data: {max_tokens: 31, clearest_pairs: 1000, validation_size: 32}
    method: {freeze_steps: 26}
    training: {steps: 66, batch_size: 10, warmup_steps: 5, decay_steps: 80}
    generation: {rerank: 4}
    evaluation: {bert: false}
    machine: {validate_every: 33}

  # With styled replies from the first step, few steps are needed, and so a large base can be afforded.
  chat_base and has_styled_dialogue:
    data: {max_tokens: 104}
    teacher: {messages: 1200, candidates: 4, lines: 1000}
    method: {freeze_steps: 100, transfer_weight: 0.5, dual_weight: 0.3}
    training: {steps: 130, batch_size: 8, styled_batch_factor: 2, learning_rate: 1.0e-4, decay_steps: 130}
    generation:
      rewrite: {beams: 1}
      strength: 1.0
      rerank: 1

  chat_base and has_styled_dialogue and cpu:
    teacher: {messages: 300, candidates: 3, lines: 100}
    method: {freeze_steps: 18}
    training: {steps: 20, batch_size: 2, styled_batch_factor: 7, warmup_steps: 3, decay_steps: 20}
    machine: {validate_every: 0}

  chat_base and needs_a_teacher:
    teacher: {name: base}

  chat_base and taught and room_for_1_7b:
    model: {base: HuggingFaceTB/SmolLM2-1.7B-Instruct}

  chat_base and taught and smollm3 and not init_from:  # Another run brings its base and its system prompt.
    model:
      base: HuggingFaceTB/SmolLM3-3B
      # It starts as a friend and not as an assistant, so that the adapters have only the voice to learn.
      # The flag drops the template's header, which every step would read.
      system_prompt: You are chatting with a friend. Reply sensibly and briefly. /system_override

  chat_base and has_styled_dialogue and smollm3 and cpu:
    generation: {strength: 1.2}  # After so few steps, the voice is faint at 1.

  chat_base and has_styled_dialogue and not smollm3 and cpu:  # At SmolLM3's pace, SmolLM2 would still echo.
    method: {freeze_steps: 28}
    training: {steps: 30, learning_rate: 4.0e-4, decay_steps: 30}

  not chat_base and not cpu:  # The paper's training, made shorter, on DialoGPT-small.
    method: {freeze_steps: 500, dual_ramp_steps: 200}
    training: {steps: 2000, batch_size: 64, warmup_steps: 200}
    generation:
      reply: {top_k: 20, temperature: 0.7, min_tokens: 1, no_repeat_ngram: 3}
      rerank: 8
    machine: {save_every: 500, validate_every: 250}

  not chat_base and cpu:
    model: {base: distilbert/distilgpt2}
    data: {max_tokens: 31, validation_size: 100}
    method: {freeze_steps: 60, dual_ramp_steps: 0}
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
    evaluation: {bert: false}
    machine: {save_every: 60, validate_every: 30}

  only_styled_replies:
    method: {transfer: unpaired}

  not sampling:  # There is nothing to choose among.
    generation: {rerank: 1}
