# `sdgc` with Chit-Chat in TCFC's place, so that everything can be downloaded.
data:
  dialogue: chitchat
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
generation:  # As chosen for `shakespeare_cpu`.
  reply: {top_k: 40, temperature: 0.9, min_tokens: 7, no_repeat_ngram: 3}
  rewrite: {beams: 3, min_tokens: 1, no_repeat_ngram: 3}
  rerank: 8
