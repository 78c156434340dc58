# The paper's formality experiment. Every training value is the default, which is SRJT's.
data:
  dialogue: tcfc
  transfer: gyafc
  style_text: tcfc
  test: tcfc
  styles: [informal, formal]
evaluation:
  max_tokens: 44  # The protocol's, so that the scores can be compared with the paper's.
