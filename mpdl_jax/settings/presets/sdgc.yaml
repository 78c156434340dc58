# The paper's Shakespeare experiment.
data:
  dialogue: tcfc
  transfer: shakespeare
  test: sdgc
  styles: [modern, shakespeare]
evaluation:
  max_tokens: 44  # The protocol's, so that the scores can be compared with the paper's.
