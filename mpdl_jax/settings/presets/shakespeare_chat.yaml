# Shakespeare by the recipe of `character`. docs/results.md has its scores.
extends: character
data:
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
generation:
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
when:
  chat_base and taught and cpu:  # All of SDGC would take the larger base hours.
    evaluation: {max_contexts: 32, max_rewrites: 16}
